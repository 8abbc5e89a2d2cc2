//! What a user of either program does, and what goes wrong.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use pg_agents_tests::files::png;
use pg_agents_tests::manual::blocks;
use pg_agents_tests::provider::{Gate, Reply};
use pg_agents_tests::{Backend, eventually, uuid};
use serde_json::{Value, json};

use super::rig::{BROKEN, FIXED, Program, Rig, labels};
use crate::cli::program::has;
use crate::dashboard::visitor::{Visitor, give_password, serve};

macro_rules! for_each_program {
    ($($story:ident),* $(,)?) => {
        $(mod $story {
            #[tokio::test]
            #[ignore = "builds the program's image"]
            async fn claude_code() {
                super::$story(super::Program::ClaudeCode).await;
            }

            #[tokio::test]
            #[ignore = "builds the program's image"]
            async fn codex() {
                super::$story(super::Program::Codex).await;
            }
        })*
    };
}

for_each_program!(
    it_fixes_a_failing_test_and_a_follow_up_continues_on_another_worker,
    it_stops_when_its_budget_runs_out_and_goes_on_when_that_is_raised,
    its_side_calls_are_recorded_once_and_folded_away,
    it_completes_only_with_an_answer_that_fits,
    a_cancel_keeps_the_files_and_the_session_and_a_crash_leaves_them_as_they_were,
    each_row_of_a_table_gets_an_agent_and_a_copy_of_the_repository,
);

#[track_caller]
fn assert_answer(result: &Value, text: &str) {
    assert_eq!(result["final_result"], json!({"text": text}), "{result:#}");
}

#[track_caller]
fn lacks(text: &str, words: &[&str]) {
    words.iter().for_each(|word| assert!(!text.contains(word), "{word:?} is in:\n{text}"));
}

async fn it_fixes_a_failing_test_and_a_follow_up_continues_on_another_worker(program: Program) {
    let rig = Rig::start(program).await;
    let mut first = rig.worker().start().await;
    let (test, [read, edit]) = (program.shell("python3 -B -m unittest"), program.fix());
    rig.play([
        test.clone().reasoning("Run them"),
        read,
        edit,
        test,
        Reply::text("A nested interval cut it short."),
    ]);

    let guide = blocks(&format!("examples/{}/README.md", program.name()), "sh");
    let commands = &guide[guide.find("pg-agents apply").expect("a command")..];
    let ran = rig.cli.launch("sh", &["-ec", commands], &[]).finish().await.exited(0);

    has(&ran.stdout, &["A nested interval cut it short.\n", &format!("+            merged[-1] = {FIXED}")]);
    let results = rig.last_call().tool_results();
    has(&results[0].text, &["FAILED (failures=1)"]);
    has(&results[3].text, &["Ran 2 tests", "OK"]);
    has(&rig.file("intervals.py").await, &[FIXED]);
    assert!(rig.provider.calls().iter().all(|call| call.cap() == Some(32_000)));

    first.stop().await;
    let (_second, url) = serve(rig.worker()).await;
    let agent = uuid(&rig.alice.value("SELECT id FROM agents", &[]).await);
    let review = program.ours("run_subagent", json!({"prompt": "Is max right?", "definition": "basic"}));
    rig.play([review, Reply::text("Max is right"), Reply::text("The reviewer agrees.")]);
    assert_answer(&rig.follow_up(agent, "/clear it with a reviewer").await, "The reviewer agrees.");

    let last = rig.last_call();
    has(&last.raw, &["A test fails.", "FAILED (failures=1)", "cut it short.", "/clear it with a reviewer"]);
    has(&last.last_tool_result().unwrap(), &["Max is right"]);
    let counts = "SELECT ARRAY[count(DISTINCT worker_id), (SELECT count(*) FROM agents WHERE parent_id = $1)]
                  FROM agent_runs WHERE agent_id = $1";
    assert_eq!(rig.alice.value(counts, &[&agent]).await, json!([2, 1]));

    let logs = rig.cli.text(&["logs", "fixer"]).await;
    println!("{logs}");
    assert_eq!(
        labels(&logs),
        format!("user {}agent user call result agent", "call result ".repeat(4)),
        "{logs}"
    );
    has(&logs, &["python3 -B -m unittest", "FAILED (failures=1)"]);
    let added = ["<system-reminder>", "<environment_context>", "You are ", "You run unattended"];
    lacks(&logs, &added);
    lacks(&ran.stderr, &added);
    assert_eq!(rig.cli.text(&["logs", "fixer", "--full"]).await.matches("You run unattended").count(), 1);
    let open = "SELECT count(*) FROM tool_calls WHERE agent_id = $1 AND status NOT IN ('success', 'failed')";
    assert_eq!(rig.alice.value(open, &[&agent]).await, 0);

    give_password(&rig.db, "alice").await;
    let page = Visitor::logged_in(&url, "alice").await.page(&format!("/agents/{agent}/transcript")).await;
    let page = page.shows(&["system: ", "python3 -B -m unittest", "The reviewer agrees."]);
    assert_eq!(page.body.matches("class=\"entry message\"").count(), 2, "{}", page.text());
}

async fn it_stops_when_its_budget_runs_out_and_goes_on_when_that_is_raised(program: Program) {
    let rig = Rig::start(program).await;
    let _worker = rig.worker().start().await;
    // Each costs 8 cents.
    let dawdling = vec![program.shell("true").thinking_for(8_000); 20];
    rig.play(program.fix().into_iter().chain(dawdling));
    let agent = rig.spawn("Fix it", &["--budget", "0.35"]).await;

    let result = rig.alice.result(agent).await;
    assert_eq!([&result["status"], &result["error_code"]], ["failed", "budget_exceeded"], "{result:#}");
    has(&rig.file("intervals.py").await, &[FIXED]);
    let is_within = "SELECT tree_cost_usd BETWEEN 0.2 AND 0.35 AND reserved_usd = 0 FROM agent_costs";
    assert_eq!(rig.alice.value(is_within, &[]).await, true, "{result:#}");
    // The first call's input is bounded by its bytes, and the second's by the provider's count of the first.
    let caps: Vec<_> = rig.provider.calls().iter().map(|call| call.cap()).collect();
    assert!(caps[0] < caps[1], "{caps:?}");

    rig.play([Reply::text("It was fixed already.")]);
    rig.cli.text(&["resume", "fixer", "--budget", "2"]).await;
    assert_answer(&rig.alice.result(agent).await, "It was fixed already.");
    has(&rig.last_call().raw, &[FIXED]);
    let logs = rig.cli.text(&["logs", "fixer"]).await;
    assert!(labels(&logs).ends_with("user agent"), "{logs}");
}

async fn its_side_calls_are_recorded_once_and_folded_away(program: Program) {
    let rig = Rig::start(program).await;
    let delegating = match program {
        Program::ClaudeCode => {
            vec![Reply::tool(
                "Agent",
                json!({"description": "Look", "prompt": "Look around", "model": "haiku"}),
            )]
        }
        Program::Codex => vec![
            Reply::tool("collaboration.spawn_agent", json!({"task_name": "look", "message": "Look around"})),
            Reply::tool("collaboration.wait_agent", json!({"timeout_ms": 80_000})),
        ],
    };
    let steps = "call result ".repeat(delegating.len() + 2);
    let filling = [program.shell("echo first"), program.shell("echo second").usage(990_000, 10)];
    let ending = [Reply::text("<summary>All is well so far</summary>"), Reply::text("Done")];
    rig.play(delegating.into_iter().chain(filling).chain(ending));
    let agent = rig.spawn("Explore", &["--budget", "40"]).await;
    let hooks =
        json!({"hooks": {"UserPromptSubmit": [{"hooks": [{"type": "prompt", "prompt": "Is it polite?"}]}]}});
    let write = "SELECT write_file(id, '.claude/settings.json', convert_to($1, 'UTF8')) FROM resources";
    rig.alice.rows(write, &[&hooks.to_string()]).await;
    let _worker = rig.worker().start().await;

    assert_answer(&rig.alice.result(agent).await, "Done");
    let logs = rig.cli.text(&["logs", "fixer"]).await;
    println!("{logs}");
    assert_eq!(labels(&logs), format!("user {steps}agent"), "{logs}");
    has(&logs, &["subagent: ", "compaction: 2 entries"]);
    assert_eq!(logs.contains("helper: "), program == Program::ClaudeCode, "{logs}");
    lacks(&logs, &["looked-42", "All is well", "polite"]);
    has(
        &rig.cli.text(&["logs", "fixer", "--full"]).await,
        &["(subagent) ", "looked-42", "(compaction) <summary>"],
    );
    let unanswered =
        "SELECT count(*) FROM tool_calls WHERE status <> 'success' OR result::text LIKE '%aborted%'";
    assert_eq!(rig.alice.value(unanswered, &[]).await, 0);
    let replies = "SELECT count(*) FROM events WHERE event_type = 'assistant'";
    assert_eq!(rig.alice.value(replies, &[]).await, rig.provider.calls().len());
}

async fn it_completes_only_with_an_answer_that_fits(program: Program) {
    let rig = Rig::start(program).await;
    let _worker = rig.worker().start().await;
    let own = "SELECT define_agent('strict', spec || $2) FROM agent_definitions WHERE name = $1";
    let additions = json!({"instructions": "Count \"exactly\".\nNever 🙂 guess."});
    rig.alice.rows(own, &[&program.name(), &additions]).await;
    let picture = rig
        .alice
        .value("SELECT create_attachment(decode($1, 'base64'))", &[&BASE64_STANDARD.encode(png(8, 8))])
        .await;
    let schema = json!({"properties": {"files": {"type": "integer"}}, "required": ["files"]});
    rig.play([
        program.shell("wc -c /tmp/*.png"),
        Reply::text(r#"{"files": "two"}"#),
        Reply::text("```json\n{\"files\": 2}\n```"),
    ]);
    let options = json!({"attachments": [picture]});
    let task = json!({"definition": "strict", "prompt": "Count", "input": {"in": "src"}, "output_schema": schema, "options": options});
    let agent = rig.alice.spawn(task).await;

    assert_eq!(rig.alice.completed(agent).await, json!({"files": 2}));
    let last = rig.last_call();
    has(&last.system(), &["Count \"exactly\".\nNever 🙂 guess."]);
    has(&last.user_texts().join("\n"), &["Count\n\n{\"in\": \"src\"}", "\"integer\"", "was not accepted"]);
    has(&last.last_tool_result().unwrap(), &[&format!("{} /tmp/", png(8, 8).len())]);

    let answer = Reply::text(r#"{"files": 3}"#);
    // Words that come with a call are no answer, though they fit the schema.
    let step = answer.clone().and_tool("missing", json!({}));
    let giving_up = program.ours("report_failure", json!({"message": "No such folder"}));
    for (replies, code, words) in [
        (vec![Reply::text("Three"); 3], "exit_code", "No result was accepted"),
        (vec![giving_up, answer.clone()], "reported_failure", "No such folder"),
        (vec![step.clone(), Reply::error(400, "It is malformed")], "exit_code", "failed: "),
        ([vec![step.clone()], vec![Reply::empty(); 9]].concat(), "exit_code", "without an answer"),
        (vec![answer.clone().whole_cap(); 9], "exit_code", "failed: "),
        ([vec![step], vec![Reply::empty().then_refuses("I won't"); 9]].concat(), "exit_code", ""),
    ] {
        rig.play(replies);
        let result = rig.follow_up(agent, "Count again").await;
        println!("{}", result["error"]);
        assert_eq!([&result["status"], &result["error_code"]], ["failed", code], "{words}: {result:#}");
        has(result["error"].as_str().unwrap(), &[words]);
    }
}

async fn a_cancel_keeps_the_files_and_the_session_and_a_crash_leaves_them_as_they_were(program: Program) {
    let rig = Rig::start(program).await;
    let mut doomed = rig.worker().flag("--lease-seconds", 10).start().await;
    let note = |word: &str| program.shell(&format!("echo {word} >>notes.txt"));
    rig.play([note("kept"), Reply::text("Noted")]);
    let agent = rig.spawn("Take a note", &[]).await;
    rig.alice.completed(agent).await;

    let gate = Gate::new();
    rig.play([note("cancelled"), Reply::text("Too late").held_by(&gate)]);
    rig.cli.text(&["send", "fixer", "Take a second"]).await;
    gate.reached_by(1).await;
    rig.cli.text(&["cancel", "fixer"]).await;
    assert_eq!(rig.alice.result(agent).await["status"], "cancelled");
    eventually("its sandbox is gone", async || !Backend::Docker.keeps_something_of(agent)).await;
    gate.open();

    let gate = Gate::new();
    rig.play([note("lost"), Reply::text("Too late").held_by(&gate)]);
    rig.cli.text(&["send", "fixer", "Take a third"]).await;
    gate.reached_by(1).await;
    rig.play([note("again"), Reply::text("Noted again")]);
    doomed.kill().await;
    let _heir = rig.worker().start().await;

    assert_answer(&rig.alice.result(agent).await, "Noted again");
    assert_eq!(rig.file("notes.txt").await, "kept\ncancelled\nagain\n");
    has(&rig.last_call().raw, &["echo kept", "echo cancelled", "Take a third"]);
    lacks(&rig.last_call().raw, &["echo lost"]);
}

async fn each_row_of_a_table_gets_an_agent_and_a_copy_of_the_repository(program: Program) {
    let rig = Rig::scripted(program, Arc::default(), move |call| {
        let is_fix = call.raw.contains("Fix the failing test");
        match program.fix().get(call.step()) {
            Some(step) if is_fix => step.clone(),
            _ => Reply::text(if is_fix { "Fixed" } else { "Nothing to do" }),
        }
    })
    .await;
    let _worker = rig.worker().start().await;
    rig.db.superuser().await.execute("GRANT CREATE ON SCHEMA public TO alice").await;
    let source = rig.cli.text(&["volume", "put", "examples/coding/repo"]).await;
    rig.cli.write("jobs.sql", blocks("docs/coding-agents.md", "sql").replace("claude-code", program.name()));

    let psql = ["-X", "-v", "ON_ERROR_STOP=1", "-v", &format!("repo={}", source.trim()), "-f", "jobs.sql"];
    rig.cli.launch("psql", &psql, &[]).finish().await.exited(0).says(&["Fixed", "Nothing to do"]);

    let files = "SELECT convert_from(read_file(volume, 'intervals.py'), 'UTF8') FROM jobs ORDER BY id";
    let files = rig.alice.column(files, &[]).await;
    has(files[0].as_str().unwrap(), &[FIXED]);
    has(files[1].as_str().unwrap(), &[BROKEN]);
}
