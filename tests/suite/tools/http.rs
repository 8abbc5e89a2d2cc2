//! HTTP tools, and the secrets that the worker adds to them.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Redirect};
use pg_agents_tests::provider::Api;
use pg_agents_tests::{Site, eventually, uuid};
use serde_json::{Value, json};

use crate::teams::actor::assert_says;
use crate::teams::team::Team;

const SECRET: &str = "hunter2/Top+Secret=42";
/// "Bearer " and the secret.
const IN_BASE64: &str = "QmVhcmVyIGh1bnRlcjIvVG9wK1NlY3JldD00Mg==";

async fn site(elsewhere: String) -> Site {
    Site::start(move |visit| {
        Some(match visit.path_and_query.as_str() {
            "/hang" => return None,
            "/flood" => "x".repeat(20_000_000).into_response(),
            "/garbage" => vec![0, 0xff, 0xfe, 1].into_response(),
            "/moved" => Redirect::temporary(&elsewhere).into_response(),
            "/broken" => (StatusCode::BAD_GATEWAY, format!("bad key {SECRET}")).into_response(),
            "/escaped" => (
                StatusCode::UNAUTHORIZED,
                r#"{"key": "hunter2\/Top\u002BSecret\u003d42", "url": "hunter2/Top%2BSecret%3D42"}"#,
            )
                .into_response(),
            "/encoded" => format!(r#"["{IN_BASE64}", "\u0068{}"]"#, &SECRET[1..]).into_response(),
            _ => json!(visit).to_string().into_response(),
        })
    })
    .await
}

fn tool(method: &str, url: String, secret: Option<&str>) -> Value {
    let mut spec = json!({"description": "Asks the site.", "http": {"method": method, "url": url, "timeout_seconds": 2},
                          "parameters": {"type": "object", "properties": {"page": {"type": "string"}, "q": {}}}});
    spec["http"].as_object_mut().unwrap().extend(secret.map(|name| ("secret".to_owned(), json!(name))));
    spec
}

#[tokio::test]
async fn the_worker_adds_a_secret_that_shows_nowhere_and_only_listed_hosts_are_called() {
    let team = Team::new(Api::Messages).await;
    let unlisted = site(String::new()).await;
    let site = site(unlisted.url("/")).await;
    let bound = format!("value_env = 'KEY'\nhosts = ['{}']\nowners = ['alice']", site.address);
    let config = format!(
        "allow_host = ['{}']\n[secrets.key]\n{bound}\n[secrets.in_url]\n{bound}\nquery = 'k'",
        site.address
    );
    let start = || {
        team.mortal_worker()
            .config(&config)
            .env("KEY", SECRET)
            .env("RUST_LOG", "info,pg_agents=debug")
            .start()
    };
    let mut worker = start().await;
    let tools = [
        ("get", tool("GET", site.url("/{page}"), Some("key"))),
        ("post", tool("POST", site.url("/post"), Some("in_url"))),
        ("open", tool("GET", site.url("/{page}"), None)),
        ("stray", tool("GET", unlisted.url("/"), None)),
        ("leak", tool("GET", unlisted.url("/"), Some("key"))),
    ];
    for (name, spec) in &tools {
        team.alice.rows("SELECT define_tool($1, $2)", &[name, spec]).await;
    }
    team.define("surfer", json!({"tools": tools.each_ref().map(|(name, _)| name)})).await;
    let surfer = team.hire("surfer", "surfer").await;

    let echo = surfer.uses("get", json!({"page": "../a?b#c", "q": "x&y=z\r\nHost: other"})).await;
    assert_eq!(echo["path_and_query"], "/..%2Fa%3Fb%23c?q=x%26y%3Dz%0D%0AHost%3A+other");
    assert_eq!(echo["headers"]["authorization"], "Bearer [secret]");
    assert_eq!(site.visits()[0].headers["authorization"], format!("Bearer {SECRET}"));
    let echo = surfer.uses("post", json!({"q": {"deep": [1]}})).await;
    assert_eq!(
        (&echo["path_and_query"], &echo["body"]),
        (&json!("/post?k=[secret]"), &json!(r#"{"q":{"deep":[1]}}"#))
    );
    let encoded = surfer.uses("get", json!({"page": "encoded"})).await;
    assert!(encoded[0].as_str().unwrap().contains("[secret]") && encoded[1] == "[secret]", "{encoded}");

    for (tool, page, words) in [
        ("get", "broken", "502 Bad Gateway: bad key [secret]"),
        ("get", "escaped", "401"),
        ("get", "hang", "timed out"),
        ("get", "garbage", "not text"),
        ("get", "moved", "307"),
        ("get", "..", "part of a path"),
        ("stray", "", "--allow-host"),
        ("leak", "", "no secret"),
    ] {
        assert_says(&surfer.uses(tool, json!({"page": page})).await["error"], words);
    }
    surfer.begins("open", json!({"page": "flood"})).await;
    assert!(surfer.is_told().await.len() < 101_000);

    let bob = team.db.owner("bob").await;
    bob.rows("SELECT define_tool('get', $1)", &[&tools[0].1]).await;
    let stolen = uuid(&bob.value(r#"SELECT spawn_tool('get', '{"page": "bob"}')"#, &[]).await);
    assert_says(&bob.result(stolen).await["error"], "no secret");

    // A call that a crash cut short may have had its effect, and is not made again.
    let mut patient = tools[0].1.clone();
    patient["http"]["timeout_seconds"] = json!(300);
    team.alice.rows("SELECT define_tool('get', $1)", &[&patient]).await;
    let hangs = || site.visits().iter().filter(|visit| visit.path_and_query == "/hang").count();
    surfer.begins("get", json!({"page": "hang"})).await;
    eventually("the call arrives", async || hangs() == 2).await;
    worker.kill().await;
    let _heir = start().await;
    assert_says(surfer.outcome().await, "interrupted");
    assert_eq!((hangs(), unlisted.visits().len()), (2, 0));

    let shown: String = team.provider.calls().iter().map(|call| call.raw.as_str()).collect();
    for place in [team.stored().await, worker.log(), team.db.log(), shown] {
        assert!(
            !place.contains("u002BSecret")
                && !place.contains("Top+Secret")
                && !place.contains("Top%2BSecret")
                && !place.contains(IN_BASE64)
        );
    }
}

#[tokio::test]
async fn a_body_is_read_in_the_charset_that_it_declares() {
    let utf16: Vec<u8> = "Grüße".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let pages = [
        ("text/plain; charset=ISO-8859-1", b"Gr\xfc\xdfe".to_vec(), "Grüße"),
        ("application/json;charset=\"windows-1251\"", b"[\"\xc4\xe0\"]".to_vec(), "[\"Да\"]"),
        ("text/csv; header=present; Charset=Shift_JIS", b"\x93\xfa\x96\x7b".to_vec(), "日本"),
        ("application/xml; charset=utf-16le", utf16.clone(), "Grüße"),
        ("application/xml", [&[0xff, 0xfe], &utf16[..]].concat(), "Grüße"),
        ("application/json", "\u{feff}[\"é\"]".into(), "[\"é\"]"),
        ("image/png; charset=utf-8", b"\x89PNG\0\0".to_vec(), "not text"),
        ("application/octet-stream", b"\x89\xfc\xdfe".to_vec(), "not text"),
    ];
    let served = pages.clone();
    let site = Site::start(move |visit| {
        let (media_type, body, _) = served[visit.path_and_query[1..].parse::<usize>().unwrap()].clone();
        Some(([("content-type", media_type)], body).into_response())
    })
    .await;
    let team = Team::new(Api::Chat).await;
    let _worker = team.worker().flag("--allow-host", &site.address).start().await;
    team.alice.rows("SELECT define_tool('get', $1)", &[&tool("GET", site.url("/{page}"), None)]).await;
    team.define("reader", json!({"tools": ["get"]})).await;
    let reader = team.hire("reader", "reader").await;

    for (number, (media_type, _, text)) in pages.iter().enumerate() {
        reader.begins("get", json!({"page": number.to_string()})).await;
        let told = reader.is_told().await;
        assert!(told == *text || *text == "not text" && told.contains(text), "{media_type}: {told}");
    }
}
