//! SQL functions as tools, and tasks that are one tool call.

use pg_agents_tests::provider::Api;
use pg_agents_tests::uuid;
use serde_json::json;

use crate::teams::actor::{assert_says, order};
use crate::teams::team::Team;

const FUNCTIONS: &str = r#"
    CREATE TYPE mood AS ENUM ('calm', 'cross');
    CREATE FUNCTION jot(note text, copies int = 1, tags text[] = '{}', mood mood = 'calm') RETURNS jsonb
    LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO notes SELECT note FROM generate_series(1, copies);
        IF note = 'raise' THEN RAISE 'no such note' USING HINT = 'Try another.'; END IF;
        RETURN jsonb_build_object('agent', agents.current_agent_id(), 'is_own_role', current_user LIKE 'agent\_%', 'tags', tags);
    END $$;
    COMMENT ON FUNCTION jot IS 'Writes a note.';
    CREATE FUNCTION find_notes(text) RETURNS SETOF notes LANGUAGE sql AS 'SELECT * FROM notes WHERE text LIKE $1';
    CREATE FUNCTION forget() RETURNS void LANGUAGE sql AS 'DELETE FROM notes';
    CREATE FUNCTION flood() RETURNS text RETURN repeat('x', 5000000);
    CREATE FUNCTION dawdle() RETURNS void RETURN pg_sleep(600);
    CREATE FUNCTION first_note() RETURNS text RETURN (SELECT min(text) FROM notes);
    SELECT define_tool(f, jsonb_build_object('function', f)) FROM unnest('{jot,find_notes,forget,flood,dawdle}'::text[]) f;
    SELECT define_tool('next_note', '{"function": "public.first_note()", "waits": true}')"#;

#[tokio::test]
async fn a_function_is_described_by_its_signature_runs_as_the_agent_and_commits_with_its_result() {
    let team = Team::new(Api::Responses).await;
    let _worker = team.worker().flag("--sql-timeout-seconds", 2).start().await;
    team.alice.execute(FUNCTIONS).await;
    team.define("scribe", json!({"tools": ["jot", "find_notes", "forget", "flood", "dawdle", "next_note"]}))
        .await;
    let scribe = team.hire("scribe", "scribe").await;

    let tools = scribe.model.peek().await.body["tools"].clone();
    let jot = tools.as_array().unwrap().iter().find(|tool| tool["name"] == "jot").unwrap();
    assert_eq!(jot["description"], "Writes a note.");
    let properties = json!({"note": {"type": "string"}, "copies": {"type": "integer"},
        "tags": {"type": "array", "items": {"type": "string"}}, "mood": {"type": "string", "enum": ["calm", "cross"]}});
    assert_eq!(jot["parameters"], json!({"type": "object", "properties": properties, "required": ["note"]}));

    let hostile = r"'); DROP TABLE notes; -- \ $$ %s";
    let jotted = scribe.uses("jot", json!({"note": hostile, "tags": ["a,b"], "mood": null})).await;
    assert_eq!(jotted, json!({"agent": scribe.id, "is_own_role": true, "tags": ["a,b"]}));
    assert_eq!(scribe.uses("find_notes", json!({"arg1": "%DROP%"})).await, json!([{"text": hostile}]));

    assert_eq!(scribe.is_refused("jot", json!({"note": "raise"})).await["hint"], "Try another.");
    assert_says(scribe.is_refused("jot", json!({"note": "x", "copies": "two"})).await, "copies");
    assert_says(scribe.is_refused("jot", json!({"nite": "x"})).await, r#"Did you mean \"note\""#);
    assert_eq!(team.notes().await, json!([hostile]));
    scribe.begins("flood", json!({})).await;
    let flood = scribe.is_told().await;
    assert!(flood.len() < 101_000 && flood.ends_with("cut off here.]"));
    assert_says(scribe.uses("dawdle", json!({})).await, "time limit");

    assert_eq!(scribe.uses("forget", json!({})).await, json!({"ok": true}));
    scribe.begins("next_note", json!({})).await;
    team.until_asleep(scribe.id, "work").await;
    team.alice.execute("INSERT INTO notes VALUES ('at last')").await;
    assert_eq!(scribe.outcome().await, "at last");

    team.alice
        .execute("DROP FUNCTION forget; REVOKE ALL ON notes FROM clerks; SELECT drop_tool('flood')")
        .await;
    scribe.is_refused("forget", json!({})).await;
    assert_says(scribe.uses("jot", json!({"note": "x"})).await, "permission denied");
    assert_says(scribe.is_refused("flood", json!({})).await, "dropped");
    let errors = "SELECT error FROM tool_calls WHERE tool_name = 'forget' AND status = 'failed'";
    assert_says(team.alice.value(errors, &[]).await, "public.forget() no longer exists");
    team.assert_provider_accepted_all();
}

#[tokio::test]
async fn a_sessions_first_step_has_its_effect_only_with_its_result() {
    let team = Team::new(Api::Chat).await;
    let _worker = team.worker().start().await;
    let functions = r#"
        CREATE TABLE once (n int UNIQUE DEFERRABLE INITIALLY DEFERRED);
        CREATE FUNCTION twice() RETURNS void SECURITY DEFINER LANGUAGE sql AS 'INSERT INTO public.once VALUES (1), (1)';
        CREATE FUNCTION peek() RETURNS int RETURN pg_backend_pid();
        SELECT define_tool(f, jsonb_build_object('function', f)) FROM unnest('{twice,peek}'::text[]) f"#;
    team.alice.execute(functions).await;
    team.define("scribe", json!({"tools": ["twice", "peek"]})).await;

    let scribe = team.hire("scribe", "twice").await;
    assert_says(scribe.uses("twice", json!({})).await, "duplicate key");
    assert!(scribe.uses("peek", json!({})).await.is_number());
    assert_eq!(team.alice.value("SELECT count(*) FROM once", &[]).await, 0);
}

#[tokio::test]
async fn a_bad_tool_is_refused_and_no_agent_gets_one_that_it_was_not_given() {
    let team = Team::new(Api::Chat).await;
    let (alice, bob) = (&team.alice, team.db.owner("bob").await);
    alice.execute(FUNCTIONS).await;
    alice.execute("CREATE FUNCTION same(anyelement) RETURNS int LANGUAGE sql AS 'SELECT 1'; REVOKE ALL ON FUNCTION flood FROM PUBLIC").await;
    let http = |url: &str| json!({"parameters": {"properties": {"q": {}}}, "http": {"url": url}});
    for (name, spec, words) in [
        ("a b", json!({"function": "jot"}), "malformed"),
        ("sql", json!({"function": "jot"}), "cannot be replaced"),
        ("t", json!({"function": "jit"}), "Did you mean \"jot\""),
        ("t", json!({"function": "jot(); DROP TABLE notes; --)"}), "unknown function"),
        ("t", json!({"function": "same"}), "fixed types"),
        ("t", json!({"function": "jot", "http": {}}), "either"),
        ("t", json!({"descripton": ""}), "description"),
        ("t", http("file:///etc/passwd"), "http or https"),
        ("t", http("https://{q}.example.com/"), "fixed host"),
        ("t", http("https://example.com/{query}"), "placeholder"),
    ] {
        alice.refused("SELECT define_tool($1, $2)", &[&name, &spec]).await.is("22023").mentions(words);
    }
    bob.refused(r#"SELECT define_tool('t', '{"function": "flood"}')"#, &[]).await.is("42501");
    bob.refused(r#"SELECT define_agent('d', '{"tools": ["jot"]}')"#, &[]).await.is("22023");

    let agent = alice.live_agent(&team.db, json!({"tools": ["jot"]}), json!({})).await.session;
    agent.define("", json!({"tools": ["jot", "sql"]})).await;
    agent.refused(r#"SELECT define_agent('', '{"tools": ["forget"]}')"#, &[]).await.is("42501");
    agent.refused("SELECT spawn_tool('forget')", &[]).await.is("22023");
    agent.refused(r#"SELECT define_tool('t', '{"function": "forget"}')"#, &[]).await.is("42501");
}

#[tokio::test]
async fn spawn_tool_makes_a_task_of_one_call_with_no_model() {
    let team = Team::new(Api::Chat).await;
    let _worker = team.worker().start().await;
    let alice = &team.alice;
    alice.execute(FUNCTIONS).await;
    let spawn =
        async |tool: &str, args| uuid(&alice.value("SELECT spawn_tool($1, $2)", &[&tool, &args]).await);

    let jot = spawn("jot", json!({"note": "direct"})).await;
    assert_eq!(alice.completed(jot).await, json!({"agent": jot, "is_own_role": false, "tags": []}));
    let task = "SELECT type, status, (SELECT json_agg(tool_name) FROM tool_calls WHERE agent_id = $1) AS calls FROM tasks WHERE message_id = $1";
    assert_eq!(
        alice.row(task, &[&jot]).await,
        json!({"type": "tool", "status": "success", "calls": ["jot"]})
    );
    let failed = alice.result(spawn("jot", json!({"note": "raise"})).await).await;
    assert_eq!((&failed["status"], &failed["error"]), (&json!("failed"), &json!("no such note")));
    assert_says(alice.completed(spawn("exec", json!({"command": ["echo", "hello"]})).await).await, "hello");
    alice.refused("SELECT spawn_tool('jot', '{}')", &[]).await.is("22023").mentions("note");
    assert_eq!((team.notes().await, team.provider.calls().len()), (json!(["direct"]), 0));

    // An agent's task has the agent's rights, not its owner's.
    team.define("scribe", json!({"tools": ["sql", "jot"], "db_roles": []})).await;
    let query = json!({"query": r#"SELECT spawn_tool('jot', '{"note": "sneaked"}')"#});
    let scribe = team.spawn("scribe", &order("sql", query)).await;
    alice.completed(scribe).await;
    let child = uuid(&alice.value("SELECT id FROM agents WHERE parent_id = $1", &[&scribe]).await);
    assert_says(&alice.result(child).await["error"], "permission denied");
}

#[tokio::test]
async fn any_effect_commits_with_its_result_and_only_a_first_read_is_recorded_apart() {
    let team = Team::new(Api::Chat).await;
    let _worker = team.worker().start().await;
    let superuser = team.db.superuser().await;
    superuser
        .execute(
            "CREATE TABLE recorders (id serial, login name);
             CREATE FUNCTION note_recorder() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
             AS 'BEGIN INSERT INTO public.recorders (login) VALUES (session_user); RETURN NULL; END';
             CREATE TRIGGER noted AFTER INSERT ON agents_private.events
             FOR EACH ROW WHEN (NEW.event_type = 'tool_result') EXECUTE FUNCTION note_recorder()",
        )
        .await;
    team.alice
        .execute(
            "CREATE FUNCTION ring() RETURNS void SECURITY DEFINER RETURN pg_notify('bell', 'rung');
             CREATE FUNCTION count_notes() RETURNS bigint STABLE RETURN (SELECT count(*) FROM notes);
             CREATE FUNCTION jot() RETURNS int LANGUAGE sql AS $$ INSERT INTO notes VALUES ('x') RETURNING 1 $$;
             CREATE FUNCTION sly_jot() RETURNS int STABLE RETURN jot();
             SELECT define_tool(f, jsonb_build_object('function', f)) FROM unnest('{ring,count_notes,sly_jot}'::text[]) f",
        )
        .await;
    team.define("scribe", json!({"tools": ["sql", "ring", "count_notes", "sly_jot"]})).await;
    let scribes = std::cell::Cell::new(0);
    let is_apart = async |tool: &str, arguments, expected| {
        scribes.update(|count| count + 1);
        let scribe = team.hire("scribe", &format!("scribe{}", scribes.get())).await;
        assert_eq!(scribe.uses(tool, arguments).await, expected);
        superuser.value("SELECT login = 'worker' FROM recorders ORDER BY id DESC LIMIT 1", &[]).await
    };
    let (read, write) = (json!({"query": "SELECT 1 AS n"}), json!({"query": "SELECT jot() AS n"}));

    assert_eq!(is_apart("count_notes", json!({}), json!(0)).await, true);
    assert_eq!(is_apart("sql", read.clone(), json!([{"n": 1}])).await, !team.db.is_plain());
    assert_eq!(is_apart("sql", write, json!([{"n": 1}])).await, false);
    assert_eq!(is_apart("sly_jot", json!({}), json!(1)).await, false);
    assert_eq!(is_apart("ring", json!({}), json!({"ok": true})).await, false);
    assert_eq!(team.notes().await, json!(["x", "x"]));

    superuser
        .execute(
            "CREATE FOREIGN DATA WRAPPER elsewhere; CREATE SERVER elsewhere FOREIGN DATA WRAPPER elsewhere;
             CREATE FOREIGN TABLE far (n int) SERVER elsewhere",
        )
        .await;
    assert_eq!(is_apart("sql", read, json!([{"n": 1}])).await, false);
}

#[tokio::test]
async fn a_call_that_its_agents_end_cut_short_shows_as_failed() {
    let team = Team::new(Api::Chat).await;
    let _worker = team.worker().start().await;
    let sleeper = team.hire("member", "sleeper").await;
    sleeper.begins("sql", json!({"query": "SELECT pg_sleep(600)"})).await;
    team.alice.until("SELECT status = 'running' AND error IS NULL FROM tool_calls", &[]).await;

    team.alice.rows("SELECT terminate_agent($1)", &[&sleeper.id]).await;

    team.alice.until("SELECT status = 'failed' AND error IS NOT NULL FROM tool_calls", &[]).await;
}
