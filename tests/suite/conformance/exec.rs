//! The built-in loop's `exec` tool.

use pg_agents_tests::provider::{Provider, Reply};
use pg_agents_tests::{Backend, Postgres};
use serde_json::json;

use crate::builtin_loop::{assert_says, tool_results};
use crate::scripted;

fn shell(script: &str) -> Reply {
    Reply::tool("exec", json!({"command": ["sh", "-c", script]}))
}

pub async fn exec_survives_whatever_a_command_does(backend: Backend) {
    let db = Postgres::start().await;
    let provider = Provider::play([
        shell("mkdir pen; echo dolly > pen/sheep; echo baa >&2; exit 37"),
        Reply::tool("exec", json!({"command": ["cat", "sheep"], "cwd": "/workspace/pen"})),
        shell("sleep 600 & echo ok"),
        shell("yes | head -c 1000000000"),
        shell(r"printf 'a\000b\377c'"),
        Reply::tool("exec", json!({"command": ["sh", "-c", "echo dozing; sleep 600"], "timeout_ms": 1000})),
        shell("kill -KILL $$"),
        Reply::tool("exec", json!({"command": ["pyhton3"]})),
        Reply::text("Survived"),
    ])
    .await;
    let _worker = backend.choose(scripted::worker(&db, &provider, "responses").await).start().await;
    let alice = db.owner("alice").await;
    // The loop shares this memory with its commands, so it cannot be holding their gigabyte.
    alice.define("shepherd", json!({"tools": ["exec"], "memory_mb": 64})).await;

    let shepherd = alice.spawn(json!({"definition": "shepherd", "prompt": "Try things"})).await;

    assert_eq!(alice.completed(shepherd).await, json!({"text": "Survived"}));
    let [failing, reading, forking, flood, binary, slow, killed, missing] = tool_results(&provider);
    for words in ["exited", "37", "baa"] {
        assert_says(&failing, words);
    }
    assert_says(&reading, "dolly");
    assert_says(&forking, "ok");
    assert!((70_000..=75_100).contains(&flood.matches('y').count()), "{} bytes were kept", flood.len());
    assert_says(&binary, "a\u{FFFD}b\u{FFFD}c");
    assert_says(&slow, "dozing");
    assert_says(&slow.replace('_', " "), "timed out");
    assert_says(&killed, "killed");
    assert_says(&missing, "pyhton3");
    assert_eq!(alice.value("SELECT count(*) FROM tool_calls", &[]).await, 8);
}
