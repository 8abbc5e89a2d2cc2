//! Volumes that are large enough for the worker to cache, and for a root worker to mount as overlays.

use std::fs;

use pg_agents_tests::provider::Api;
use pg_agents_tests::{Backend, Session, Worker, eventually, uuid};
use serde_json::json;
use uuid::Uuid;

use crate::sharing::{hire_with, texts, tries};
use crate::teams::actor::{Actor, assert_says, shell};
use crate::teams::team::Team;

const REPO: &str = "/workspace/src/repo";

/// One large file, and `a/1/x` to `f/2/y`.
async fn repository(owner: &Session) -> Uuid {
    let volume = uuid(&owner.value("SELECT create_shared_volume($1, '{}', 'rw', 2)", &[&REPO]).await);
    let fill = "SELECT write_file($1, 'large', convert_to(repeat('x', 1000000), 'UTF8')), write_symlink($1, 'a/link', '1'),
                       (SELECT count(write_file($1, p, convert_to(p, 'UTF8')))
                        FROM unnest('{a,b,c,d,e,f}'::text[]) a, unnest('{1/x,1/y,2/x,2/y}'::text[]) b, concat(a, '/', b) p)";
    owner.rows(fill, &[&volume]).await;
    volume
}

/// Runs a script in the volume, which must then be stored as the sandbox has it.
async fn edits(owner: &Session, volume: Uuid, agent: &Actor, script: &str) {
    edits_at(REPO, owner, volume, agent, script).await;
}

async fn edits_at(path: &str, owner: &Session, volume: Uuid, agent: &Actor, script: &str) {
    let list = r"find . -mindepth 1 -type f -exec md5sum {} + -o -type d -printf 'folder  %p\n' -o -type l -printf '%l  %p\n'
                 find . -type f -perm -100 -printf 'executable  %p\n'";
    let seen = agent.runs(&format!("cd {path}; {script}; ({list}) | LC_ALL=C sort")).await;
    let stored = r#"SELECT string_agg(line, '' ORDER BY line COLLATE "C") FROM read_files($1) f,
        unnest(ARRAY[coalesce(md5(content), target, kind), CASE WHEN executable THEN 'executable' END]) what,
        concat(what, '  ./', path, chr(10)) line WHERE what IS NOT NULL"#;
    assert_eq!(owner.value(stored, &[&volume]).await, seen, "after {script}");
}

fn cached_copies(worker: &Worker) -> usize {
    fs::read_dir(worker.state_dir().join("volumes")).map_or(0, Iterator::count)
}

pub async fn every_change_to_a_cached_volume_is_saved_and_no_run_sees_anothers_unsaved_ones(
    backend: Backend,
) {
    let mut team = Team::new(Api::Responses).await;
    let worker = backend.choose(team.worker()).start().await;
    let alice = &team.alice;
    let repo = repository(alice).await;
    let first = hire_with(&team, "builder", "first", &[repo]).await;
    let is_overlay =
        first.runs(&format!("stat -f -c %T {REPO}; echo own >src/note")).await.starts_with("overlay");
    assert_eq!(is_overlay, matches!(backend, Backend::Bubblewrap) && nix::unistd::geteuid().is_root());

    // `mv` would copy a folder that can't be renamed, and so change its inode.
    let swap = "was=$(stat -c %i b); mv b t; mv c b; mv t c; test $was = $(stat -c %i c)";
    for script in [
        "echo more >>a/1/x; chmod +x a/1/y; rm a/2/x; ln a/2/y hard; mkdir -p new/in; touch new/in/z brief",
        &format!("{swap}; rm brief; touch -h a/link"),
        "mv b t; mv c b; mv t c; rm -r d; mkdir -p d/1; echo anew >d/1/x",
        "rm -r e/1; ln -s ../f/1 e/1; rm f/2/x; mkdir f/2/x; mv e/2 new/in/moved; rm f/2/y; mkfifo f/2/y",
    ] {
        edits(alice, repo, &first, script).await;
    }
    alice
        .rows(
            "SELECT remove_file($1, 'f/1'), write_file($1, 'f/1', 'hers'), write_file($1, 'c/2/x', 'hers')",
            &[&repo],
        )
        .await;
    edits(alice, repo, &first, "grep -q hers f/1").await;

    // Another run starts from the same cached copy, which is out of date by now.
    let second = hire_with(&team, "builder", "second", &[repo]).await;
    edits(alice, repo, &second, "test ! -e a/2/x; echo second >>b/1/x").await;
    let saved = texts(alice, repo).await;
    let refused = format!("cd {REPO}; echo mine | tee large b/2/y; head -c 3000000 /dev/zero >heap");
    assert_says(tries(&first, "exec", shell(&refused)).await, "not saved");
    for agent in [&second, &first] {
        edits(alice, repo, agent, "test ! -e heap").await;
    }
    assert!(texts(alice, repo).await == saved);
    eventually("both runs share one cached copy", async || cached_copies(&worker) == 1).await;
    alice.rows("SELECT revoke_access($1, $2, 'use')", &[&repo, &second.id]).await;
    assert_eq!(second.runs("find src /.pg_agents_changes -type f || true").await.matches("/x").count(), 0);

    // The next run has a folder of its workspace above the volume, and may only read.
    for agent in [&first, &second] {
        agent.says("Done").await;
        alice.completed(agent.id).await;
    }
    alice
        .rows("SELECT revoke_access($1, $2, 'write'), send_text($2, 'You are first')", &[&repo, &first.id])
        .await;
    edits(alice, repo, &first, "grep -q own ../note; test ! -w a/1/x; test ! -w a").await;
    alice.rows("SELECT write_file($1, 'b/1/y', 'hers')", &[&repo]).await;
    edits(alice, repo, &first, "grep -q hers b/1/y").await;
    assert_says(
        tries(&first, "exec", shell(&format!("cd {REPO}; chmod u+w large; : >large"))).await,
        "read-only",
    );
    edits(alice, repo, &first, "test -s large").await;
    first.says("Done").await;
    alice.completed(first.id).await;

    // The same version with other content, as when a failover loses a write and another follows it.
    let rewrite = "UPDATE agents_private.volume_files SET path = 'other' WHERE path = 'large'";
    team.db.superuser().await.execute(rewrite).await;
    team.db.restart().await;
    let alice = &team.db.owner("alice").await;
    let spawn = json!({"definition": "builder", "prompt": "You are third", "options": {"resources": [repo]}});
    let third = team.cast.actor("third", alice.spawn(spawn).await);
    edits(alice, repo, &third, "test -s other").await;
    third.says("Done").await;
    alice.completed(third.id).await;

    alice.rows("SELECT drop_resource($1)", &[&repo]).await;
    eventually("a dropped volume leaves the worker's disk", async || cached_copies(&worker) == 0).await;
    assert!(!worker.log().contains("could not cache"), "{}", worker.log());
}

#[tokio::test]
async fn a_root_workers_docker_mounts_a_large_volume_as_an_overlay_that_is_limited_and_private() {
    let team = Team::new(Api::Responses).await;
    let worker = Backend::Docker.choose(team.worker()).flag("--max-disk-mb", 32).start().await;
    let alice = &team.alice;
    let (paths, mut volumes) = (["/workspace/repo", "/data", "/tmp/nested/repo"], Vec::new());
    for path in paths {
        let volume = uuid(&alice.value("SELECT create_shared_volume($1, '{}', 'rw', 10)", &[&path]).await);
        let fill = "SELECT write_file($1, 'large', convert_to(repeat('x', 9000000), 'UTF8')),
                           write_file($1, 'a/x', 'old'), write_file($1, 'b/y', 'old')";
        alice.rows(fill, &[&volume]).await;
        volumes.push(volume);
    }
    let first = hire_with(&team, "builder", "first", &volumes).await;
    let second = hire_with(&team, "builder", "second", &volumes[..1]).await;

    let kind = if nix::unistd::geteuid().is_root() { "overlay" } else { "tmpfs" };
    let mounts =
        first.runs(&format!("touch /tmp/nested/own; df -m --output=fstype,size {}", paths.join(" "))).await;
    assert_eq!(Vec::from_iter(mounts.split_whitespace().skip(2)), [kind, "32", kind, "32", "tmpfs", "32"]);
    assert_eq!(first.runs("grep ' /data ' /proc/mounts | grep -c nosuid,nodev").await.trim(), "1");
    second.runs("true").await;
    eventually("the host has no mount of them", async || {
        !fs::read_to_string("/proc/self/mounts").unwrap().contains(worker.state_dir().to_str().unwrap())
    })
    .await;

    for (path, volume) in paths.into_iter().zip(&volumes).take(2) {
        edits_at(path, alice, *volume, &first, "echo new >>a/x; mv b c; mkdir d; touch d/z").await;
    }
    let refused = "cd repo; echo unsaved >a/x; head -c 3000000 /dev/zero >heap";
    assert_says(tries(&first, "exec", shell(refused)).await, "not saved");
    edits_at(paths[0], alice, volumes[0], &second, "grep -q oldnew a/x; test ! -e heap; rm c/y").await;
    assert!(!worker.log().contains("overlays do not work"), "{}", worker.log());
}
