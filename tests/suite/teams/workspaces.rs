//! `/workspace` comes back after a sleep, a crash or a fork, on any worker.

use pg_agents_tests::docker::containers_of;
use pg_agents_tests::provider::Api;
use pg_agents_tests::{eventually, uuid};
use serde_json::json;

use super::actor::{assert_says, shell};
use super::team::Team;

const FILL: &str = "mkdir -p src/deep empty; echo dolly > 'src/deep/a sheep'; : > blank; echo gone > doomed
                    printf '#!/bin/sh\\n' > run; chmod 750 run; ln -s src/deep link; ln -s /etc/passwd outside
                    head -c 300000 /dev/urandom > noise";

/// Prints each entry's kind, mode and target, and each file's checksum.
const SURVEY: &str =
    "find . -mindepth 1 -printf '%p %y %m %l\\n' | sort; find . -type f -exec cksum {} + | sort";

#[tokio::test]
async fn a_workspace_comes_back_after_a_sleep_a_crash_and_a_fork_and_is_private() {
    let team = Team::new(Api::Chat).await;
    let mut first = team.worker().start().await;
    let mason = team.hire("builder", "mason").await;
    mason.runs(FILL).await;
    let before_sleep = mason.runs(&format!("rm doomed; {SURVEY}")).await;

    mason.begins("sleep", json!({"seconds": 86_400})).await;
    team.until_asleep(mason.id, "timer").await;
    eventually("the sleeper has no container", async || containers_of(mason.id).is_empty()).await;
    first.stop().await;
    let mut second = team.mortal_worker().start().await;
    team.tell(mason.id, "Wake up").await;
    assert_eq!(mason.runs(SURVEY).await, before_sleep);

    let before_crash =
        mason.runs(&format!("rmdir empty; echo now a file > empty; mv src lib; {SURVEY}")).await;
    let _lost = mason.model.take().await;
    second.kill().await;
    let _third = team.worker().start().await;
    assert_eq!(mason.runs(SURVEY).await, before_crash);

    let forked = mason.uses("fork_and_continue", json!({"continuations": ["You are twin"]})).await;
    let twin = team.cast.actor("twin", uuid(&forked["agent_ids"][0]));
    mason.runs("echo later > masons").await;
    let twins = twin.runs(&format!("{SURVEY}; rm noise; echo mine > twins")).await;
    assert_eq!(twins, before_crash);
    for agent in [&mason, &twin] {
        agent.uses("sleep", json!({"seconds": 1})).await;
    }
    assert_eq!(mason.runs("ls | grep -e masons -e twins -e noise").await, "masons\nnoise\n");
    assert_eq!(twin.runs("ls | grep -e masons -e twins -e noise").await, "twins\n");

    let (child, _) = team.child_of(&mason, "child").await;
    assert_eq!(child.runs("ls -A").await, "");
    team.assert_provider_accepted_all();
}

#[tokio::test]
async fn a_workspace_is_stored_by_content_and_up_to_a_stated_size() {
    let team = Team::new(Api::Chat).await;
    let _worker = team.worker().flag("--max-workspace-mb", 2).start().await;
    let mason = team.hire("builder", "mason").await;

    mason.runs("head -c 400000 /dev/urandom > noise").await;
    let stored = team.stored().await.len();
    mason.runs("cp noise copy; cp noise another; touch noise").await;
    let growth = team.stored().await.len() - stored;
    assert!(growth < 50_000, "two copies took {growth} bytes");

    mason.begins("exec", shell("head -c 3000000 /dev/urandom > heap")).await;
    assert_says(mason.is_told().await, "not saved");
    assert_says(mason.is_told().await, 2 << 20);
    assert!(team.stored().await.len() - stored < 100_000, "what is past the limit was stored");

    mason.runs("rm -f heap; echo tidy > note").await;
    mason.uses("sleep", json!({"seconds": 1})).await;
    assert_eq!(mason.runs("cmp noise copy; ls").await, "another\ncopy\nnoise\nnote\n");

    // The owner hears only of what is still not saved when a run ends.
    let warnings = "SELECT text FROM warnings";
    assert_eq!(team.alice.column(warnings, &[]).await, json!([]));
    mason.begins("exec", shell("head -c 3000000 /dev/urandom > heap")).await;
    mason.says("All is well").await;
    team.alice.completed(mason.id).await;
    assert_says(team.alice.column(warnings, &[]).await, "/workspace were not saved");
}
