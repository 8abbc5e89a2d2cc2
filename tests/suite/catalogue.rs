//! Walks every object of the extension, so that one added later fails a test until it is covered.

use std::collections::{BTreeMap, BTreeSet};

use pg_agents_tests::provider::{Point, Provider, Reply};
use pg_agents_tests::{Postgres, Session, Worker, uuid};
use serde_json::{Value, json};
use uuid::Uuid;

use crate::scripted;

const OURS: &str = "('agents', 'agents_private', 'agents_worker')";

/// Relations that hold nothing of any one owner's.
const SHARED: &[&str] = &[
    "agents.model_metadata",
    "agents.provider_status",
    "agents.workers",
    "agents_private.copied_owners",
    "agents_private.current_models",
    "agents_private.default_models",
    "agents_private.live_workers",
    "agents_private.model_changes",
    "agents_private.model_faults",
    "agents_private.models",
    "agents_private.owner_roles",
    "agents_private.owners",
    "agents_private.provider_pauses",
    "agents_private.rate_leases",
    "agents_private.settings",
    "agents_private.waiting_marker",
    "agents_private.worker_providers",
    "agents_private.workers",
];

/// Relations that only an agent's own session has rows in.
const PERSONAL: &[&str] = &["agents.inbox"];

/// Tables whose rows a worker takes at once, and that are read only through a view that joins them to their owner's.
const TAKEN_AT_ONCE: &[&str] = &["agents_private.trigger_notes"];

/// Tables whose rows last only for a moment, or come only from an upgrade. No role may read them at all.
const FLEETING: &[&str] = &[
    "agents_private.current_jobs",
    "agents_private.exited_runs",
    "agents_private.fired_rows",
    "agents_private.held_vectors",
    "agents_private.runner_logins",
    "agents_private.server_calls",
    "agents_private.trigger_requests",
    "agents_private.untidy_media",
    "agents_private.untidy_resources",
];

/// Each public routine that takes the id of something. `$1` is a stranger's, and `$own` the caller's.
const CALLS_ON_AN_AGENT: &[&str] = &[
    "SELECT * FROM await_completion($1, 0)",
    "SELECT * FROM await_many(ARRAY[$1::uuid], 0)",
    "SELECT cancel_agent($1)",
    "SELECT create_token($1)",
    "CALL end_external_run($1)",
    "SELECT close_external_run($1, 0)",
    "SELECT * FROM open_external_run($1)",
    "SELECT fork_agent($1, '{Go on}')",
    "SELECT fork_agent($1, NULL, $own)",
    "SELECT get_embedding($1)",
    "SELECT * FROM get_status($1)",
    "SELECT * FROM list_files($1)",
    "SELECT mcp_call('read_transcript', jsonb_build_object('agent', $1::uuid))",
    "SELECT spawn_tool('get_status', '{\"agent\": \"a\"}', $1)",
    "SELECT grant_access($1, $own, 'read_transcript')",
    "SELECT grant_access($own, $1, 'read_transcript')",
    "SELECT purge_agents('0', $1)",
    "SELECT * FROM read_transcript($1)",
    "SELECT resume_agent($1)",
    "SELECT revoke_access($1, $own, 'read_transcript')",
    "CALL run_agent('Hi', parent_id => $1)",
    "SELECT send_message($1, upsert_message('json', '1'))",
    "SELECT send_text($1, 'Hi')",
    "SELECT set_budget($1, 9)",
    "SELECT set_definition($1, 'basic')",
    "SELECT spawn_agent(parent_id => $1)",
    "SELECT spawn_agents('{Hi}', parent_id => $1)",
    "CALL start_external_run($1)",
    "SELECT terminate_agent($1)",
    "SELECT wait_briefly(ARRAY[$1::uuid], 0, now())",
    "CALL wait_for(ARRAY[$1::uuid], 0)",
    // An id is no token.
    "SELECT redeem_token($1)",
    "SELECT revoke_token($1)",
];
const CALLS_ON_A_MESSAGE: &[&str] = &[
    "SELECT * FROM await_reply($1, 0)",
    "SELECT send_message($own, $1)",
    "SELECT upsert_message('json', '1', in_reply_to => $1)",
];
const CALLS_ON_A_VOLUME: &[&str] = &[
    "SELECT * FROM changed_files($1)",
    "SELECT create_token($1)",
    "SELECT drop_resource($1)",
    "SELECT * FROM list_files($1)",
    "SELECT read_file($1, 'SECRET')",
    "SELECT * FROM read_files($1)",
    "SELECT remove_file($1, 'SECRET')",
    "SELECT set_baseline($1)",
    "SELECT spawn_agent(options => jsonb_build_object('resources', ARRAY[$1::uuid]))",
    "SELECT write_file($1, 'a', 'b')",
    "SELECT write_folder($1, 'a')",
    "SELECT write_symlink($1, 'a', 'b')",
];
const CALLS_ON_A_SERVER: &[&str] = &["SELECT attach_mcp_server($1)"];
const CALLS_ON_A_QUESTION: &[&str] = &["SELECT answer($1, 'Yes')"];
const CALLS_ON_AN_APPROVAL: &[&str] = &["SELECT decide_approval($1, true)", "SELECT withdraw_approval($1)"];
const CALLS_ON_AN_ATTACHMENT: &[&str] = &[
    "SELECT send_text($own, 'Hi', ARRAY[$1::uuid])",
    "SELECT spawn_agent(options => jsonb_build_object('attachments', ARRAY[$1::uuid]))",
];
const CALLS_ON_IDS: [&[&str]; 7] = [
    CALLS_ON_AN_AGENT,
    CALLS_ON_A_MESSAGE,
    CALLS_ON_A_VOLUME,
    CALLS_ON_A_SERVER,
    CALLS_ON_A_QUESTION,
    CALLS_ON_AN_APPROVAL,
    CALLS_ON_AN_ATTACHMENT,
];
/// Each that takes a name. Those in `plant_secrets` are alice's, and not those of one of her end users.
const CALLS_ON_A_NAME: &[&str] = &[
    "SELECT alter_agent_trigger($1)",
    "SELECT alter_daemon($1)",
    "SELECT alter_eval($1)",
    "SELECT alter_schedule($1)",
    "SELECT alter_webhook($1)",
    "SELECT drop_agent_trigger($1)",
    "SELECT drop_daemon($1)",
    "SELECT drop_eval($1)",
    "SELECT drop_schedule($1)",
    "SELECT drop_webhook($1)",
    "SELECT enable_webhook($1)",
    "SELECT estimate_trigger($1)",
    "SELECT refresh_trigger($1)",
    "SELECT sample_trigger($1)",
    "SELECT trigger_script('drop', $1)",
    "SELECT wake_daemon($1)",
    "SELECT compare_definitions($1, 'basic', 'basic')",
    "SELECT eval_differences($1, 'basic', 'basic')",
    "SELECT optimize_definition($1, 'basic', 10)",
    "SELECT run_eval($1, 'basic')",
];
const CALLS_FOR_ADMINS: &[&str] = &[
    "SELECT activate_database()",
    "SELECT alter_model('scripted', '{}')",
    "SELECT load_prices('[]')",
    "SELECT register_model('free', 'chat', 0, 0)",
    "SELECT script_model('scripted', '[]')",
    "SELECT set_owner_limits('bob', '{}')",
];
/// Public routines that can reach only what is the caller's own.
const CALLS_ON_ONESELF: &[&str] = &[
    "allow_lending",
    "begin_job",
    "call_runner",
    "changes",
    "changes_cursor",
    "commit_now",
    "continue_job",
    "create_agent_trigger",
    "create_attachment",
    "create_daemon",
    "create_credential",
    "create_eval",
    "create_k8s_scope",
    "create_runner",
    "create_schedule",
    "create_shared_volume",
    "create_webhook",
    "cron_times",
    "current_agent_id",
    "current_agent_run_id",
    "current_agent_type",
    "current_end_user",
    "database_is_active",
    "define_agent",
    "define_tool",
    "drop_tool",
    "embed",
    "erase_user",
    "fire_agent_trigger",
    "has_columns",
    "installation",
    "job_vectors",
    "mcp_tools",
    "note_trigger_row",
    "note_trigger_rows",
    "owner_key",
    "register_message_schema",
    "report_failure",
    "run_jobs",
    "score_interval",
    "spawn_embedding",
    "spawn_mcp_server",
    "sql_tool_only_read",
    "sql_tool_record",
    "sql_tool_run",
    "submit",
    "upgrade_agents",
    "version",
];

/// Private functions that run before an entry, or on a runner's login, with their caller's rights.
const CALLED_FOR_RUNNERS: &[&str] = &[
    "add_runner",
    "call_by_name",
    "is_function_tool",
    "load_eval",
    "look_up_function",
    "may_have_notified",
    "read_examples",
    "runner_body",
    "runner_of",
    "runner_of_session",
    "runner_padding",
    "with_runner",
];

/// Private functions that views and policies call, with their reader's rights.
const CALLED_BY_VIEWS: &[&str] = &[
    "all_capabilities",
    "answer_id",
    "as_json",
    "asks_for_all_users",
    "batch_totals",
    "cause_of_event",
    "changed_names",
    "chat_text",
    "count_steps",
    "default_model",
    "definition_hash",
    "definition_type",
    "expand",
    "expanded_text",
    "failed_tasks",
    "few_elements",
    "first_message_of",
    "foreign_media",
    "foreign_messages",
    "has_children",
    "has_earlier_sharer",
    "has_shown_task",
    "hash_key",
    "holds",
    "is_above_end_user",
    "is_end_users_session",
    "item_bodies",
    "item_ids",
    "last_activity",
    "last_outcome",
    "latest_task",
    "latest_task_id",
    "leak_barrier",
    "my_definitions",
    "my_grants",
    "my_inbox",
    "my_owner",
    "needs_model_now",
    "owners_of_role",
    "paused_models",
    "read_cursor",
    "read_event",
    "read_items",
    "readable_agents",
    "readable_lineage",
    "is_shared_item",
    "readable_item_holders",
    "readable_media",
    "reads_as_agent",
    "received_messages",
    "result_details",
    "result_of_call",
    "run_of_role",
    "short_hash",
    "shown_key",
    "shown_owner",
    "shown_state",
    "spent_in",
    "state_of_task",
    "status_of",
    "status_of_active_task",
    "stopped_draft",
    "stopped_reply",
    "stops_of",
    "task_type",
    "text_of",
    "transcript_length",
    "unindexed",
    "usable_resources",
    "utc_today",
    "triggers_of_role",
    "version_of_trigger",
    "wait_reason_of",
    "waits_for_budget",
    "waits_for_provider",
    "was_cut_short",
    "without_env_and_headers",
];

async fn names(session: &Session, sql: &str) -> Vec<String> {
    serde_json::from_value(session.column(sql, &[]).await).unwrap()
}

/// The qualified names of our relations for which `condition` on `pg_class c` holds.
pub async fn relations(session: &Session, condition: &str) -> Vec<String> {
    let sql = format!(
        "SELECT n.nspname || '.' || c.relname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
         WHERE n.nspname IN {OURS} AND c.relkind NOT IN ('i', 'I') AND ({condition}) ORDER BY 1"
    );
    names(session, &sql).await
}

/// The names of our routines for which `condition` on `pg_proc p` and `pg_namespace n` holds.
async fn routines(session: &Session, condition: &str) -> Vec<String> {
    let sql = format!(
        "SELECT p.proname FROM pg_proc p JOIN pg_namespace n ON n.oid = p.pronamespace
         WHERE n.nspname IN {OURS} AND ({condition}) ORDER BY 1"
    );
    names(session, &sql).await
}

/// Every row that the session can read, as text, by relation.
pub async fn everything_visible(session: &Session, condition: &str) -> BTreeMap<String, BTreeSet<String>> {
    let mut visible = BTreeMap::new();
    for relation in relations(session, &format!("c.relkind NOT IN ('S', 'c') AND {condition}")).await {
        let rows = match session
            .try_rows(&format!("SELECT to_jsonb(r)::text AS row FROM {relation} r"), &[])
            .await
        {
            Err(refusal) if refusal.code == "42501" && relation.starts_with("agents_") => Vec::new(),
            rows => rows.unwrap_or_else(|error| panic!("{} cannot read {relation}: {error:?}", session.role)),
        };
        visible.insert(relation, rows.iter().map(|row| row["row"].as_str().unwrap().to_owned()).collect());
    }
    visible
}

/// How many rows each table has, to show that something wrote nothing.
pub async fn row_counts(db: &Postgres) -> BTreeMap<String, usize> {
    let tables = everything_visible(&db.superuser().await, "c.relkind = 'r'").await;
    tables.into_iter().map(|(table, rows)| (table, rows.len())).collect()
}

/// A model that does what the prompts of `plant_secrets` need.
pub async fn secretive_model() -> Provider {
    Provider::start(|call| match call.last_user_text() {
        task if task.contains("hang") => Reply::hang(),
        task if task.contains("reuse") => Reply::text("SECRET result"),
        task if task.contains("nap") => Reply::text("SECRET").and_tool("sleep", json!({"seconds": 3600})),
        task if task.contains("ask") => Reply::tool("ask_user", json!({"question": "SECRET"})),
        task if task.contains("approve") => Reply::tool("secret_tool", json!({"word": "SECRET"})),
        task if task.contains("serve") && call.step() == 0 => {
            Reply::tool("SECRET__exec", json!({"command": ["true"]}))
        }
        _ if call.step() == 0 => {
            Reply::tool("exec", json!({"command": ["sh", "-c", "echo SECRET | tee file"]}))
        }
        _ => Reply::text("SECRET result"),
    })
    .await
}

/// Gives every table but a search's a row of alice's, with `SECRET` wherever she can put text. Returns one
/// thing of hers for each of `CALLS_ON_IDS`. The worker must allow the host `127.0.0.1:1`.
pub async fn plant_secrets(db: &Postgres, provider: &Provider) -> [Uuid; 7] {
    let alice = db.owner("alice").await;
    db.admin().await.rows("SELECT set_owner_limits('alice', $1)", &[&json!({"max_depth": 7})]).await;
    alice
        .execute(
            "SELECT register_message_schema('shared_with_her_agents', '{}');
             CREATE FUNCTION fail(r agents.agent_result) RETURNS int RETURN (r).status::int;
             CREATE FUNCTION secret_tool(word text) RETURNS text RETURN word;
             REVOKE EXECUTE ON FUNCTION secret_tool FROM PUBLIC;
             CREATE TABLE watched (id int PRIMARY KEY, text text);
             CREATE VIEW nothing AS SELECT WHERE false",
        )
        .await;
    alice.define("SECRET", json!({"instructions": "SECRET", "tools": ["exec"], "timeout_seconds": 0})).await;
    alice.define("SECRET napper", json!({"tools": ["sleep"], "stream": true})).await;
    alice
        .execute(
            r#"SELECT define_tool('secret_tool', '{"function": "secret_tool", "description": "SECRET"}');
               SELECT define_agent('SECRET asker', '{"tools": ["ask_user", "secret_tool"], "require_approval": ["secret_tool"]}');
               SELECT create_webhook('SECRET', 'http://127.0.0.1:1/SECRET', '{task.created}');
               SELECT create_schedule('SECRET', '0 0 29 2 *', 'basic', 'SECRET'), create_daemon('SECRET', 'basic', 'nothing');
               SELECT create_agent_trigger('SECRET', 'watched', 'SECRET asker',
                                           '{"when": "1 / id = 1", "write": {"text": "text"}, "overwrite": true, "prompt": "SECRET ask"}');
               CREATE TABLE repeated (text text);
               SELECT create_agent_trigger('SECRET reuse', 'repeated', 'basic', '{"reuse": true, "prompt": "SECRET reuse"}');
               SET agents.user_id = 'SECRET user';
               INSERT INTO repeated VALUES ('SECRET');
               INSERT INTO watched VALUES (0, 'SECRET'), (1, 'SECRET')"#,
        )
        .await;
    provider.wait_for_calls(2).await;
    alice.until("SELECT EXISTS (TABLE reusable_results)", &[]).await;

    let options = json!({"labels": {"a": "SECRET"}, "type_config": {"a": "SECRET"}, "on_complete": "fail"});
    let worked = alice
        .spawn(json!({"definition": "SECRET", "prompt": "SECRET", "input": "SECRET", "name": "SECRET",
                      "idempotency_key": "SECRET", "options": options}))
        .await;
    alice.completed(worked).await;
    db.superuser().await.rows("SELECT agents_worker.warn($1, 'SECRET')", &[&worked]).await;
    alice.rows("SELECT fork_agent($1, '{SECRET hang}')", &[&worked]).await;
    provider.wait_for_calls(5).await;
    let napper = alice.spawn(json!({"definition": "SECRET napper", "prompt": "SECRET nap"})).await;
    alice.until("SELECT status = 'waiting' FROM get_status($1)", &[&napper]).await;
    alice.until("SELECT EXISTS (TABLE reply_drafts)", &[]).await;
    let file = alice
        .value("SELECT create_attachment('GIF89a\\001\\000\\001\\000SECRET'::bytea, name => 'SECRET')", &[])
        .await;
    alice
        .spawn(json!({"prompt": "SECRET", "options": {"run_at": "2999-01-01", "attachments": [file]}}))
        .await;

    alice.spawn(json!({"definition": "SECRET asker", "prompt": "SECRET approve"})).await;
    alice.until("SELECT EXISTS (TABLE questions) AND EXISTS (TABLE approvals)", &[]).await;
    let made = alice
        .row(
            r#"SELECT create_shared_volume('/SECRET', '{"SECRET": "SECRET"}', 'rw') AS volume,
                      spawn_mcp_server('{"type": "runtime", "name": "SECRET"}') AS server,
                      (SELECT id FROM questions) AS question, (SELECT id FROM approvals) AS approval"#,
            &[],
        )
        .await;
    alice
        .completed(
            alice.spawn(json!({"prompt": "SECRET serve", "options": {"resources": [made["server"]]}})).await,
        )
        .await;

    alice
        .execute(
            r#"CREATE TABLE labelled AS VALUES ('SECRET reuse', 'SECRET'), ('SECRET reuse too', 'SECRET');
               SELECT create_eval('SECRET', 'labelled', '{"expected": {"text": "column2"}}'), run_eval('SECRET', 'basic')"#,
        )
        .await;
    alice.until("SELECT EXISTS (SELECT FROM eval_scores WHERE examples = 2)", &[]).await;

    db.admin().await.execute(r#"SELECT alter_model('scripted', '{"batch_discount": 0.5}')"#).await;
    provider.batches().hold(Point::Run);
    alice.spawn(json!({"prompt": "SECRET", "options": {"batch_api": true}})).await;
    db.admin().await.until("SELECT bool_or(state = 'running') FROM provider_batches", &[]).await;

    let live = alice.live_agent(db, json!({"type": "SECRET", "timeout_seconds": 0}), json!({})).await;
    let child = live.session.spawn(json!({"name": "SECRET child"})).await;
    live.session.define("", json!({"instructions": "SECRET"})).await;
    live.session.rows("SELECT create_token($1), cancel_agent($1)", &[&child]).await;
    alice.rows("SELECT grant_access($1, $2, 'read_transcript')", &[&worked, &live.agent_id]).await;
    let reply = live.session.value("SELECT submit($1)", &[&json!({"text": "SECRET"})]).await;
    [
        &json!(live.agent_id),
        &reply,
        &made["volume"],
        &made["server"],
        &made["question"],
        &made["approval"],
        &file,
    ]
    .map(uuid)
}

/// Gives the optimizer's tables a row of alice's. A search can't be an end user's.
pub async fn plant_search(db: &Postgres) {
    let search = r#"CREATE TABLE divided AS SELECT 'SECRET reuse ' || n AS text, 'SECRET result' AS answer,
                        (ARRAY['train', 'valid'])[n % 2 + 1] AS split FROM generate_series(1, 4) n;
                    SELECT create_eval('SECRET search', 'divided', '{"expected": {"text": "answer"}, "split": "split"}');
                    SELECT optimize_definition('SECRET search', 'basic', 10)"#;
    let alice = db.owner("alice").await;
    alice.execute(search).await;
    alice.until("SELECT status = 'completed' FROM optimizations", &[]).await;
}

/// Lets everyone name the private tables, which shows that their policies hold by themselves.
const LOWER_THE_FENCE: &str = "GRANT USAGE ON SCHEMA agents_private TO PUBLIC";

#[tokio::test]
async fn nothing_of_an_owners_shows_to_another_owner_end_user_or_agent() {
    let db = Postgres::start().await;
    let provider = secretive_model().await;
    let _worker =
        scripted::worker(&db, &provider, "chat").await.flag("--allow-host", "127.0.0.1:1").start().await;
    let (alice, bob, dave) = (db.owner("alice").await, db.owner("bob").await, db.owner("alice").await);
    let (admin, superuser) = (db.admin().await, db.superuser().await);
    superuser.execute(LOWER_THE_FENCE).await;
    dave.execute("SET agents.user_id = 'dave'").await;
    let endless = json!({"timeout_seconds": 0});
    let bobs = bob.live_agent(&db, endless.clone(), json!({})).await;
    let alices = dave.live_agent(&db, endless, json!({})).await;
    // The name will move on to a secret definition, which would show as a change to this agent's own.
    alice.define("live", json!({})).await;
    // Each outsider, the agent that it may act on, and which of alice's things it does share.
    let outsiders: [(&Session, Uuid, &[&str]); 4] = [
        (&bob, bobs.agent_id, &[]),
        (&bobs.session, bobs.agent_id, &[]),
        (&alices.session, alices.agent_id, &["message_schemas"]),
        (&dave, alices.agent_id, &["message_schemas", "definition", "owner_limits", ".tools"]),
    ];
    let mut before = Vec::new();
    for (outsider, ..) in outsiders {
        before.push(everything_visible(outsider, "true").await);
    }
    let all_before = everything_visible(&superuser, "true").await;

    let hidden = plant_secrets(&db, &provider).await;
    plant_search(&db).await;
    admin.execute(r#"SELECT register_model('unserved', 'chat', 1, 1, '{"provider": "absent"}')"#).await;
    let waiter = db.owner("alice").await;
    waiter.execute("SET agents.user_id = 'SECRET user'").await;
    waiter.spawn(json!({"prompt": "SECRET", "model": "unserved"})).await;
    waiter.until("SELECT EXISTS (TABLE wait_reasons)", &[]).await;

    for session in [&alice, &admin] {
        let seen = format!("{:?}", everything_visible(session, "c.relname <> 'automation_errors'").await);
        for id in hidden.iter().map(Uuid::to_string).chain(["SECRET user".into()]) {
            assert!(!seen.contains(&id), "{} sees {id} without asking for all users", session.role);
        }
    }
    let (alice, admin) = (alice.for_all_users().await, admin.for_all_users().await);
    let all = everything_visible(&superuser, "true").await;
    let (hers, admins) = (everything_visible(&alice, "true").await, everything_visible(&admin, "true").await);
    for relation in all
        .keys()
        .filter(|name| ![SHARED, PERSONAL, FLEETING, TAKEN_AT_ONCE].concat().contains(&name.as_str()))
    {
        assert_ne!(all[relation], all_before[relation], "plant_secrets puts nothing in {relation}");
        if relation.starts_with("agents.") {
            assert_ne!(hers[relation], before[0][relation], "alice cannot see her own {relation}");
            assert_eq!(admins[relation].len(), all[relation].len(), "an admin cannot see all of {relation}");
        }
    }
    for ((outsider, _, shared), before) in outsiders.iter().zip(before) {
        for (relation, rows) in everything_visible(outsider, "true").await {
            if shared.iter().any(|part| relation.contains(part)) {
                continue;
            }
            let new: Vec<_> = rows.difference(&before[&relation]).collect();
            let harmless = SHARED.contains(&relation.as_str()) && !format!("{new:?}").contains("SECRET");
            assert!(new.is_empty() || harmless, "{} sees in {relation}: {new:#?}", outsider.role);
        }
    }

    for (outsider, own, _) in outsiders {
        for (calls, hidden) in CALLS_ON_IDS.into_iter().zip(hidden) {
            for call in calls {
                let call = call.replace("$own", &format!("'{own}'"));
                let refusal = outsider.refused(&call, &[&hidden]).await;
                let missing = outsider.refused(&call, &[&Uuid::new_v4()]).await;
                assert!(refusal.code == "42501" && !refusal.hint.is_empty(), "{call}: {refusal:?}");
                assert_eq!(
                    format!("{refusal:?}"),
                    format!("{missing:?}"),
                    "{call} tells hidden from missing"
                );
            }
        }
        for call in CALLS_ON_A_NAME {
            let (refusal, missing) =
                (outsider.refused(call, &[&"SECRET"]).await, outsider.refused(call, &[&"ABSENT"]).await);
            assert_eq!(format!("{refusal:?}").replace("SECRET", "ABSENT"), format!("{missing:?}"), "{call}");
        }
        for table in FLEETING {
            assert_eq!(outsider.refused(&format!("TABLE {table}"), &[]).await.code, "42501");
        }
        for call in CALLS_FOR_ADMINS {
            outsider.refused(call, &[]).await.is("42501");
        }
    }
    let calls = [&CALLS_ON_IDS.concat(), CALLS_ON_A_NAME, CALLS_FOR_ADMINS].concat().join(" ");
    let mut untried = routines(&superuser, "n.nspname = 'agents'").await;
    untried
        .retain(|name| !calls.contains(&format!(" {name}(")) && !CALLS_ON_ONESELF.contains(&name.as_str()));
    assert!(untried.is_empty(), "no outsider has tried {untried:?}");
}

#[tokio::test]
async fn an_agent_sees_its_own_rows_and_those_of_agents_whose_transcript_it_may_read() {
    let db = Postgres::start().await;
    let provider = Provider::play([Reply::tool("submit", json!({"result": "Done"}))]).await;
    let _worker = scripted::worker(&db, &provider, "chat").await.start().await;
    let alice = db.owner("alice").await;
    let reader = alice.live_agent(&db, json!({}), json!({})).await;
    let author = alice.spawn(json!({"prompt": "Write"})).await;
    alice.completed(author).await;
    let mentions = async |id: Uuid| -> Value {
        let visible =
            everything_visible(&reader.session, "n.nspname = 'agents' AND c.relname <> 'audit_log'").await;
        let about = |rows: &BTreeSet<String>| rows.iter().any(|row| row.contains(&id.to_string()));
        visible.iter().filter(|(_, rows)| about(rows)).map(|(name, _)| &name["agents.".len()..]).collect()
    };
    assert_eq!(
        mentions(reader.agent_id).await,
        json!(["agent_costs", "agent_results", "agent_runs", "agents", "chat_messages", "tasks"])
    );

    alice.rows("SELECT grant_access($1, $2, 'send_messages')", &[&author, &reader.agent_id]).await;
    assert_eq!(mentions(author).await, json!(["agent_grants"]));

    alice.rows("SELECT grant_access($1, $2, 'read_transcript')", &[&author, &reader.agent_id]).await;
    assert_eq!(
        mentions(author).await,
        json!([
            "agent_costs",
            "agent_grants",
            "agent_results",
            "agent_runs",
            "agents",
            "chat_messages",
            "events",
            "llm_request_costs",
            "llm_requests",
            "llm_run_costs",
            "messages",
            "tasks",
            "tool_calls"
        ])
    );
    assert_eq!(reader.session.value("SELECT count(*) FROM messages", &[]).await, 3);
    assert_eq!(reader.session.value("SELECT count(*) FROM inbox", &[]).await, 1);
    assert_eq!(reader.session.value("SELECT count(*) FROM workers", &[]).await, 0);
    assert_eq!(alice.value("SELECT count(*) FROM workers", &[]).await, 1);
}

#[tokio::test]
async fn no_relation_can_be_written_and_no_private_function_called() {
    let db = Postgres::start().await;
    let _worker = Worker::on(&db).without_docker().start().await;
    let (alice, superuser) = (db.owner("alice").await, db.superuser().await);
    let agent = alice.live_agent(&db, json!({}), json!({})).await.session;

    for session in [&alice, &agent, &db.admin().await, &db.login("worker").await] {
        let role = &session.role;
        let writable = "CASE c.relkind WHEN 'S' THEN has_sequence_privilege(c.oid, 'USAGE, UPDATE')
                        ELSE has_table_privilege(c.oid, 'DELETE, TRUNCATE, TRIGGER')
                          OR has_any_column_privilege(c.oid, 'INSERT, UPDATE, REFERENCES') END";
        assert_eq!(relations(session, writable).await, [""; 0], "{role} may write these");
        for relation in relations(session, "c.relkind IN ('r', 'v')").await {
            for write in ["INSERT INTO _ DEFAULT VALUES", "DELETE FROM _"] {
                let refusal = session.refused(&write.replace('_', &relation), &[]).await;
                // Postgres finds some views not updatable before it looks at rights.
                assert!(
                    ["42501", "55000"].contains(&refusal.code.as_str()),
                    "{role}, {relation}: {refusal:?}"
                );
            }
        }

        let schemas = |right| {
            format!(
                "SELECT s FROM unnest(ARRAY{}) s WHERE has_schema_privilege(s, '{right}')",
                OURS.replace('(', "[").replace(')', "]")
            )
        };
        assert_eq!(names(session, &schemas("CREATE")).await, [""; 0]);
        let usable = names(session, &schemas("USAGE")).await;
        assert_eq!(usable, ["agents", "agents_worker"][..if role == "worker" { 2 } else { 1 }], "{role}");

        let executable = "has_function_privilege(p.oid, 'EXECUTE')";
        let mut private = routines(session, &format!("n.nspname = 'agents_private' AND {executable}")).await;
        // entries.rs shows that an entry's private half is safe to call.
        private.retain(|name| !CALLED_BY_VIEWS.contains(&name.as_str()) && !name.starts_with("enter_"));
        private.retain(|name| !name.starts_with("as_caller_"));
        private.retain(|name| !CALLED_FOR_RUNNERS.contains(&name.as_str()) && !name.starts_with("prepare_"));
        assert_eq!(private, [""; 0], "{role} may execute these");
        let workers = routines(session, &format!("n.nspname = 'agents_worker' AND {executable}")).await;
        assert_eq!(workers.is_empty(), role != "worker", "{role}: {workers:?}");
    }

    let membership = "SELECT pg_has_role('worker', $1, 'MEMBER')";
    assert_eq!(superuser.value(membership, &[&agent.role]).await, false);
}

#[tokio::test]
async fn every_object_is_under_row_security_documented_and_registered_for_dumps() {
    let db = Postgres::start().await;
    let superuser = db.superuser().await;
    assert!(relations(&superuser, "c.relkind = 'r'").await.len() > 10);

    for (fault, condition) in [
        ("of a kind that these tests do not know", "c.relkind NOT IN ('r', 'v', 'S', 'c')"),
        ("without row-level security", "c.relkind = 'r' AND NOT c.relrowsecurity"),
        (
            "not security_invoker",
            "c.relkind = 'v' AND NOT EXISTS (SELECT FROM pg_options_to_table(c.reloptions)
                                             WHERE option_name = 'security_invoker' AND option_value::boolean)",
        ),
        (
            "not registered for dumps",
            "c.relkind IN ('r', 'S') AND EXISTS (SELECT FROM pg_extension WHERE extname = 'pg_agents' AND c.oid <> ALL (extconfig))",
        ),
        (
            "without a comment",
            "n.nspname = 'agents' AND coalesce(obj_description(c.oid, 'pg_class'), obj_description(c.reltype, 'pg_type')) IS NULL",
        ),
    ] {
        assert_eq!(relations(&superuser, condition).await, [""; 0], "relations {fault}");
    }
    for (fault, condition) in [
        ("without a comment", "n.nspname = 'agents' AND obj_description(p.oid, 'pg_proc') IS NULL"),
        (
            "SECURITY DEFINER with a loose search path",
            "p.prosecdef AND NOT EXISTS (SELECT FROM unnest(p.proconfig) s WHERE s LIKE 'search_path=%, pg_temp')",
        ),
        (
            "private and callable, with the caller's search path",
            "n.nspname = 'agents_private' AND p.prosqlbody IS NULL AND p.probin IS NULL AND p.proconfig IS NULL
             AND EXISTS (SELECT FROM aclexplode(p.proacl) a WHERE a.grantee <> p.proowner)",
        ),
        (
            "of the worker's, without a lock time-out or the planner's settings",
            "n.nspname = 'agents_worker'
             AND NOT (p.proconfig::text ~ 'lock_timeout=[1-9]'
                      AND p.proconfig @> '{enable_seqscan=off, enable_hashjoin=off, enable_mergejoin=off, jit=off,
                                           plan_cache_mode=force_generic_plan}')",
        ),
    ] {
        assert_eq!(routines(&superuser, condition).await, [""; 0], "routines {fault}");
    }
}

#[tokio::test]
async fn an_owner_finds_its_rows_by_index_and_so_never_reads_a_larger_owners() {
    let db = Postgres::start().await;
    let alice = db.owner("alice").await;
    alice.execute("SET enable_seqscan = off").await;

    for (view, table) in [
        ("agents", "agents"),
        ("tasks", "tasks"),
        ("agent_runs", "runs"),
        ("messages", "messages"),
        ("events", "events"),
        ("llm_requests", "ledger"),
    ] {
        let plan = names(&alice, &format!("EXPLAIN SELECT * FROM {view}")).await;
        let is_by_owner = |lines: &[String]| {
            lines[0].contains(&format!(" {table}_owner_")) && lines[1].contains("Index Cond: (owner = ANY")
        };
        assert!(plan.windows(2).any(is_by_owner), "{view}:\n{}", plan.join("\n"));
    }
}
