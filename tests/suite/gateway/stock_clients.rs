//! Agent frameworks and coding agents work through the gateway on their defaults, with the shipped models.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use pg_agents_tests::provider::{Api, Call, Options, Provider, Reply};
use pg_agents_tests::{promptly, tool};
use serde_json::json;
use tokio::process::Command;

use super::caller::Answer;
use super::rig::{Rates, Rig, model};

const GPT: &str = "gpt-6.2-sol";
const CLAUDE: &str = "claude-sonnet-5-5";

/// The provider's own rules are about what the loop sends, and would reject some of what these clients do.
async fn lenient_rig(script: impl Fn(&Call) -> Reply + Send + Sync + 'static) -> Rig {
    let lenient = Options { enforce_rules: false, ..Options::default() };
    Rig::around(Provider::start_with(lenient, script).await, None).await
}

/// A program among the clients' Python packages.
fn packaged(path: &str) -> PathBuf {
    let lib = std::fs::read_dir(Path::new(&tool("stock-clients")).join("../lib")).expect("an install");
    lib.flatten().next().expect("a Python").path().join("site-packages").join(path)
}

/// Has a client answer `tool_call`, and asserts that it prints what the model makes of the result.
/// `command` is given the gateway's address.
async fn assert_two_turns(
    model: &str,
    tool_call: Reply,
    result: &str,
    command: impl FnOnce(&str) -> Command,
) {
    let rig = lenient_rig(move |call| match call.last_tool_result() {
        None => tool_call.clone().reasoning("I should look"),
        Some(result) => Reply::text(format!("Expect {result}")),
    })
    .await;
    let api = if model == CLAUDE { Api::Messages } else { Api::Responses };
    let caller = rig.caller(api, json!({"model": model})).await;
    let home = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).expect("a home");
    std::fs::write(home.path().join("forecast.txt"), "rain in New York").expect("a file");

    let mut command = command(&caller.origin);
    command.env_clear().current_dir(&home).env("HOME", home.path()).env("PATH", "/usr/bin:/bin");
    command.env("OPENAI_BASE_URL", format!("{}/v1", caller.origin)).env("OPENAI_API_KEY", &caller.key);
    command.env("ANTHROPIC_BASE_URL", &caller.origin).env("ANTHROPIC_API_KEY", &caller.key);
    // Nothing leaves this machine: telemetry is off, and the proxy for all else is the provider, which is no proxy.
    command
        .envs(["HTTP_PROXY", "HTTPS_PROXY"].map(|name| (name, rig.provider.origin())))
        .env("NO_PROXY", "127.0.0.1");
    command.envs([("OPENAI_AGENTS_DISABLE_TRACING", "1"), ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1")]);
    let output = promptly("the client ends", command.stdin(Stdio::null()).kill_on_drop(true).output()).await;
    let output = output.expect("the client starts");
    let (printed, complaints) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(
        output.status.success() && printed.contains("Expect") && printed.contains(result),
        "{printed}{complaints}"
    );

    let charged: Vec<_> =
        rig.ledger(caller.agent).await.iter().map(|row| row["output_tokens"].clone()).collect();
    let billed: Vec<_> = rig.provider.bills().iter().map(|bill| json!(bill.usage.output)).collect();
    assert_eq!((charged.len(), charged), (2, billed));
}

async fn assert_forecasts(framework: &str, provider: &str, model: &str) {
    let mut python = Command::new(tool("stock-clients") + "/python");
    python.args(["-c", include_str!("../../programs/stock_clients.py"), framework, provider, model]);
    assert_two_turns(model, Reply::tool("weather", json!({"city": "New York"})), "rain in New York", |_| {
        python
    })
    .await;
}

#[tokio::test]
#[ignore = "installs the clients"]
async fn the_openai_agents_sdk_works_on_its_defaults() {
    assert_forecasts("agents", "openai", GPT).await;
}

#[tokio::test]
#[ignore = "installs the clients"]
async fn langchain_works_on_its_defaults() {
    assert_forecasts("langchain", "openai", GPT).await;
    assert_forecasts("langchain", "anthropic", CLAUDE).await;
}

#[tokio::test]
#[ignore = "installs the clients"]
async fn pydantic_ai_works_on_its_defaults() {
    assert_forecasts("pydantic-ai", "openai", GPT).await;
    assert_forecasts("pydantic-ai", "anthropic", CLAUDE).await;
}

#[tokio::test]
#[ignore = "installs the clients"]
async fn claude_code_works_on_its_defaults() {
    let mut claude = Command::new(packaged("claude_agent_sdk/_bundled/claude"));
    claude.args(["--print", "What is the forecast?", "--model", CLAUDE]);
    assert_two_turns(
        CLAUDE,
        Reply::tool("Read", json!({"file_path": "forecast.txt"})),
        "rain in New York",
        |_| claude,
    )
    .await;
}

#[tokio::test]
#[ignore = "installs the clients"]
async fn codex_works_on_its_defaults() {
    // With the older model it offers a hosted search.
    for (model, call, result) in [
        (GPT, Reply::tool("collaboration.list_agents", json!({})), "/root"),
        ("gpt-5.5", Reply::tool("exec_command", json!({})), "cmd"),
    ] {
        let mut codex = Command::new(packaged("codex_cli_bin/bin/codex"));
        assert_two_turns(model, call, result, |gateway| {
            let provider = format!(
                "model_providers.agents={{name='agents', base_url='{gateway}/v1', env_key='OPENAI_API_KEY'}}"
            );
            codex.args(["exec", "--skip-git-repo-check", "--model", model, "-c", "analytics.enabled=false"]);
            codex.args(["-c", "model_provider=agents", "-c", &provider, "Which agents are there?"]);
            codex
        })
        .await;
    }
}

#[tokio::test]
async fn the_search_that_codex_offers_unasked_is_left_out_with_a_warning_unless_it_is_allowed() {
    let rig = lenient_rig(|_| Reply::text("Hello")).await;
    let caller = rig.caller(Api::Responses, json!({})).await;
    let search = |is_live: bool| json!({"type": "web_search", "external_web_access": is_live});
    let (own, sent) =
        (caller.tool("read"), || rig.provider.calls().pop().expect("a call").body["tools"].take());
    let cached = json!({"tools": [own, search(false)], "tool_choice": "auto"});
    for fields in [cached.clone(), json!({"tools": [search(true), own], "client_metadata": {}})] {
        caller.send(caller.request("Hi", fields)).await.ok();
        assert_eq!(sent(), json!([own]));
    }
    let warned = "SELECT text LIKE '%web_search was left out%' FROM warnings WHERE agent_id = $1";
    assert_eq!(rig.alice.column(warned, &[&caller.agent]).await, json!([true]));

    for (fields, name) in [
        (json!({"tools": [search(true)]}), "web_search"),
        (json!({"tools": [search(false)], "tool_choice": "required"}), "web_search"),
        (json!({"tools": [search(false), {"type": "code_interpreter"}]}), "code_interpreter"),
    ] {
        caller.send(caller.request("Hi", fields)).await.refused(400, name);
    }

    rig.register("searcher", Api::Responses, Rates::standard(), json!({"allow": ["web_search"]})).await;
    let searcher = rig.caller(Api::Responses, json!({"model": "searcher"})).await;
    searcher.send(searcher.request("Hi", cached.clone())).await.ok();
    assert_eq!(sent(), cached["tools"]);
}

#[tokio::test]
async fn what_is_free_and_stateless_passes_and_one_refusal_names_all_that_is_not() {
    let rig = lenient_rig(|_| Reply::text("Hello")).await;
    let caller = rig.caller(Api::Responses, json!({})).await;
    let request = |tool: &str, ttl: &str, mode: &str| {
        let namespace =
            json!({"type": "namespace", "name": "mine", "tools": [{"type": tool, "name": "look"}]});
        let fields = json!({
            "input": [{"type": "additional_tools", "tools": [namespace]}, {"role": "user", "content": "Hi"}],
            "reasoning": {"context": "all_turns", "mode": mode},
            "client_metadata": {"turn_id": "1"},
            "prompt_cache_options": {"ttl": ttl, "comparison_response_id": "resp_1"},
        });
        caller.request("", fields)
    };
    caller.send(request("function", "30m", "standard")).await.ok();
    assert_eq!(rig.provider.calls()[0].body["prompt_cache_options"], json!({"ttl": "30m"}));
    let refusal = caller.send(request("web_search", "12h", "pro")).await;
    refusal.refused(
        400,
        "reasoning.mode, prompt_cache_options.ttl, web_search (in additional_tools) are refused",
    );
}

#[tokio::test]
async fn betas_pass_by_their_value() {
    let rig = lenient_rig(|_| Reply::text("Hello")).await;
    let caller = rig.caller(Api::Messages, json!({})).await;
    let send = async |betas: &str, edit: &str| {
        let request = caller.request("Hi", json!({"context_management": {"edits": [{"type": edit}]}}));
        let response = caller.prepare(request).header("anthropic-beta", betas).send().await;
        Answer::read(Api::Messages, response.expect("a response")).await
    };
    let (free, costly) =
        ("claude-code-20250219, effort-2025-11-24", "effort-2025-11-24,fast-mode-2026-02-01,new-2027-01-01");
    send(free, "clear_thinking_20251015").await.ok();
    assert_eq!(rig.provider.calls()[0].header("anthropic-beta"), Some(free));
    send(free, "compact_20260112").await.refused(400, "context_management.compact_20260112 is refused");
    send(costly, "clear_tool_uses_20250919")
        .await
        .refused(400, "fast-mode-2026-02-01, anthropic-beta: new-2027-01-01 are");

    let allow = async |names| {
        rig.admin.rows("SELECT alter_model($1, $2)", &[&model(Api::Messages), &json!({"allow": names})]).await
    };
    allow(json!(["fast-mode-2026-02-01"])).await;
    send(costly, "clear_tool_uses_20250919").await.refused(400, "anthropic-beta: new-2027-01-01 is refused");
    allow(json!(["anthropic-beta", "context_management"])).await;
    send(costly, "compact_20260112").await.ok();
}
