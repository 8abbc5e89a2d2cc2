//! Spawning: transactions, idempotency, batches, and what an agent may spawn.

use pg_agents_tests::{Postgres, Worker, uuid};
use serde_json::{Value, json};

#[tokio::test]
async fn a_rolled_back_spawn_leaves_nothing_and_a_late_commit_runs_once() {
    let db = Postgres::start().await;
    let _workers = [Worker::on(&db).start().await, Worker::on(&db).start().await];
    let (alice, slow) = (db.owner("alice").await, db.owner("alice").await);
    alice.define("greeter", json!({"command": ["echo", "hello"]})).await;
    let greet = json!({"definition": "greeter", "prompt": "Greet"});

    let before = crate::catalogue::row_counts(&db).await;
    alice.execute("BEGIN").await;
    alice.spawn(json!({"definition": "greeter", "prompt": "Never mind", "idempotency_key": "k"})).await;
    alice.execute("ROLLBACK").await;
    assert_eq!(crate::catalogue::row_counts(&db).await, before);

    // Later spawns overtake this one, so a worker that only looked forward would miss it.
    slow.execute("BEGIN").await;
    let late = slow.spawn(greet.clone()).await;
    for _ in 0..2 {
        alice.completed(alice.spawn(greet.clone()).await).await;
    }
    assert_eq!(alice.value("SELECT count(*) FROM agent_runs", &[]).await, 2);
    slow.execute("COMMIT").await;

    assert_eq!(alice.completed(late).await, json!({"text": "hello"}));
    alice.completed(alice.spawn(greet).await).await;
    let runs = alice.column("SELECT count(*) FROM agent_runs GROUP BY agent_id", &[]).await;
    assert_eq!(runs, json!([1, 1, 1, 1]));
}

#[tokio::test]
async fn a_spawn_records_its_arguments_and_gives_the_agent_a_task() {
    let db = Postgres::start().await;
    let alice = db.owner("alice").await;
    let input_schema =
        json!({"type": "object", "required": ["row"], "properties": {"row": {"type": "integer"}}});
    let spec = json!({"sandbox": "external", "type": "triage", "input_schema": input_schema});
    let hash = alice.define("triage", spec).await;

    let options = json!({"labels": {"team": "blue"}, "type_config": {"depth": 2}});
    let id = alice
        .spawn(json!({"definition": "triage", "input": {"row": 7}, "name": "seventh", "budget_usd": 0.25,
                      "timeout_seconds": 40, "options": options}))
        .await;
    let agent = "SELECT name, type, parent_id, root_id, owner, user_id, definition_id, status, labels,
                        type_config, budget_usd, timeout_seconds, step_count FROM agents WHERE id = $1";
    assert_eq!(
        alice.row(agent, &[&id]).await,
        json!({"name": "seventh", "type": "triage", "parent_id": null, "root_id": id, "owner": "alice",
               "user_id": null, "definition_id": hash, "status": "pending", "labels": {"team": "blue"},
               "type_config": {"depth": 2}, "budget_usd": 0.25, "timeout_seconds": 40, "step_count": 0})
    );
    let status = alice.status(id).await;
    assert_eq!((&status["input"], &status["labels"]), (&json!({"row": 7}), &json!({"team": "blue"})));
    let task = "SELECT t.type, t.status, t.sender_agent_id, m.content
                FROM tasks t JOIN messages m ON m.id = t.message_id WHERE t.agent_id = $1";
    assert_eq!(
        alice.row(task, &[&id]).await,
        json!({"type": "agent", "status": "pending", "sender_agent_id": null, "content": {"row": 7}})
    );

    let both = alice.spawn(json!({"definition": "triage", "prompt": "Sort it", "input": {"row": 8}})).await;
    assert_eq!(alice.row(task, &[&both]).await["content"], json!({"text": "Sort it", "input": {"row": 8}}));
    let defaults = alice.row(agent, &[&both]).await;
    assert_eq!((&defaults["budget_usd"], &defaults["timeout_seconds"]), (&json!(1), &json!(300)));

    let idle = alice.spawn(json!({"definition": "triage"})).await;
    assert_eq!(alice.status(idle).await["status"], "idle");
    assert!(alice.rows(task, &[&idle]).await.is_empty());

    alice
        .refused_spawn(json!({"definition": "triage", "input": {"row": "seven"}}))
        .await
        .is("22023")
        .mentions("row");
}

#[tokio::test]
async fn an_idempotency_key_returns_the_first_agent_of_the_same_caller_and_end_user() {
    let db = Postgres::start().await;
    let (alice, bob) = (db.owner("alice").await, db.owner("bob").await);
    for owner in [&alice, &bob] {
        owner.define("clerk", json!({"sandbox": "external"})).await;
    }
    let order = json!({"definition": "clerk", "prompt": "Ship it", "idempotency_key": "order-1"});

    let first = alice.spawn(order.clone()).await;
    assert_eq!(alice.spawn(order.clone()).await, first);
    assert_eq!(alice.value("SELECT count(*) FROM tasks", &[]).await, 1);
    assert_ne!(bob.spawn(order.clone()).await, first);

    let mut by_agent = order.clone();
    let run = alice.start_run(&db, first).await;
    let child = run.session.spawn(by_agent.clone()).await;
    assert_ne!(child, first);
    assert_eq!(run.session.spawn(by_agent.clone()).await, child);

    alice.execute("SET agents.user_id = 'carol'").await;
    let carols = alice.spawn(order.clone()).await;
    assert!(![first, child].contains(&carols));
    assert_eq!(alice.spawn(order).await, carols);

    // A retry that arrives while the first attempt is still uncommitted.
    by_agent["idempotency_key"] = json!("order-2");
    let (retry, observer) = (db.owner("bob").await, db.superuser().await);
    bob.execute("BEGIN").await;
    let original = bob.spawn(by_agent.clone()).await;
    let commit_once_it_waits = async {
        observer
            .until("SELECT wait_event_type = 'Lock' FROM pg_stat_activity WHERE usename = 'bob'", &[])
            .await;
        bob.execute("COMMIT").await;
    };
    let (repeated, ()) = tokio::join!(retry.spawn(by_agent), commit_once_it_waits);
    assert_eq!(repeated, original);
}

#[tokio::test]
async fn a_batch_is_an_idle_parent_and_waiting_for_it_waits_for_its_descendants() {
    let db = Postgres::start().await;
    let (alice, bob) = (db.owner("alice").await, db.owner("bob").await);
    alice.define("clerk", json!({"sandbox": "external"})).await;
    let batch = alice.spawn(json!({"budget_usd": 40})).await;
    let one_a_row = "SELECT spawn_agent('Row ' || n, 'clerk', parent_id => $1) FROM generate_series(1, 2) n";
    let clerks = alice.column(one_a_row, &[&batch]).await;

    let under = "SELECT count(*) FROM agents WHERE parent_id = $1 AND root_id = $1";
    assert_eq!(alice.value(under, &[&batch]).await, 2);
    bob.refused_spawn(json!({"parent_id": batch})).await.is("42501");

    for clerk in clerks.as_array().unwrap() {
        let early = alice.row("SELECT * FROM await_completion($1, 0)", &[&batch]).await;
        assert_eq!(early["error_code"], "await_timeout");
        let run = alice.start_run(&db, uuid(clerk)).await;
        alice.end_run(&run, 0).await;
    }
    assert_eq!(alice.result(batch).await["error_code"], Value::Null);
}

#[tokio::test]
async fn each_spawn_of_a_statement_goes_by_its_own_arguments_and_end_user() {
    let db = Postgres::start().await;
    let alice = db.owner("alice").await;
    alice.define("clerk", json!({"type": "clerk"})).await;
    alice.execute("SELECT spawn_agent(name => 'batch')").await;

    // Each row differs from the one before in one thing, and is spawned twice.
    alice
        .execute(
            r#"SELECT set_config('agents.user_id', end_user, true),
                      spawn_agent(NULL, definition, NULL, NULL, NULL, budget, seconds, n || '.' || copy,
                                  (SELECT id FROM agents WHERE name = parent), NULL, options::jsonb)
               FROM (VALUES (1, 'basic', 2, 10, NULL, '', '{"labels": {"a": 1}}'), (2, 'basic', 2, 10, NULL, '', '{}'),
                            (3, 'clerk', 2, 10, NULL, '', '{}'), (4, 'clerk', 3, 10, NULL, '', '{}'),
                            (5, 'clerk', 3, 20, NULL, '', '{}'), (6, 'clerk', 3, 20, 'batch', '', '{}'),
                            (7, 'clerk', 3, 20, NULL, '', '{}'), (8, 'clerk', 3, 20, NULL, 'ann', '{}'))
                    r(n, definition, budget, seconds, parent, end_user, options), generate_series(1, 2) copy
               ORDER BY n, copy"#,
        )
        .await;

    alice.execute("SET agents.all_users = on").await;
    let made = "SELECT concat_ws(' ', type, budget_usd, timeout_seconds, root_id = id, user_id, labels)
                FROM agents WHERE name LIKE '%.' || $1 ORDER BY name";
    let expected = json!([
        r#"generic 2 10 t {"a": 1}"#,
        "generic 2 10 t {}",
        "clerk 2 10 t {}",
        "clerk 3 10 t {}",
        "clerk 3 20 t {}",
        "clerk 3 20 f {}",
        "clerk 3 20 t {}",
        "clerk 3 20 t ann {}"
    ]);
    for copy in ["1", "2"] {
        assert_eq!(alice.column(made, &[&copy]).await, expected);
    }
}

#[tokio::test]
async fn a_spawn_sees_what_changed_since_the_last_one_of_its_transaction() {
    let db = Postgres::start().await;
    let (alice, elsewhere) = (db.owner("alice").await, db.owner("alice").await);
    alice.define("clerk", json!({"type": "first"})).await;

    alice.execute("BEGIN; SELECT spawn_agent(NULL, 'clerk')").await;
    elsewhere.define("clerk", json!({"type": "theirs"})).await;
    alice
        .execute(
            r#"DO $$ BEGIN
                   PERFORM spawn_agent(NULL, 'clerk');
                   PERFORM define_agent('clerk', '{"type": "ours"}');
                   PERFORM spawn_agent(NULL, 'clerk');
                   BEGIN
                       PERFORM define_agent('clerk', '{"type": "undone"}');
                       PERFORM spawn_agent(NULL, 'clerk');
                       RAISE 'undo';
                   EXCEPTION WHEN raise_exception THEN
                       PERFORM spawn_agent(NULL, 'clerk');
                   END;
               END $$; COMMIT"#,
        )
        .await;

    let types = alice.column("SELECT type FROM agents ORDER BY created_at", &[]).await;
    assert_eq!(types, json!(["first", "theirs", "ours", "ours"]));

    // Within one query, another session's change shows once 20 ms have passed.
    elsewhere.execute("SELECT pg_advisory_lock(1)").await;
    let slow = "SELECT spawn_agent(NULL, 'clerk'); SELECT pg_advisory_lock(1), pg_sleep(0.02);
                SELECT spawn_agent(NULL, 'clerk', name => 'late')";
    tokio::join!(alice.execute(slow), async {
        elsewhere
            .until("SELECT count(*) > 0 FROM pg_locks WHERE locktype = 'advisory' AND NOT granted", &[])
            .await;
        elsewhere.define("clerk", json!({"type": "newest"})).await;
        elsewhere.execute("SELECT pg_advisory_unlock(1)").await;
    });
    assert_eq!(alice.value("SELECT type FROM agents WHERE name = 'late'", &[]).await, "newest");
}

#[tokio::test]
async fn an_agent_spawns_only_what_it_may_and_can_only_lower_limits() {
    let db = Postgres::start().await;
    crate::scripted::register_model(&db, "chat").await;
    let alice = db.owner("alice").await;
    alice.define("helper", json!({"sandbox": "external", "budget_usd": 0.5, "timeout_seconds": 100})).await;
    alice.define("auditor", json!({"sandbox": "external"})).await;
    let stranger = alice.spawn(json!({"definition": "auditor"})).await;
    let boss = alice.live_agent(&db, json!({"can_spawn": ["helper"]}), json!({})).await;
    let agent = &boss.session;

    let own = agent.value("SELECT definition_id FROM agents WHERE id = current_agent_id()", &[]).await;
    for definition in [json!("basic"), json!("helper"), own] {
        let child = agent.spawn(json!({"definition": definition, "prompt": "Help"})).await;
        let family = alice.row("SELECT parent_id, root_id, owner FROM agents WHERE id = $1", &[&child]).await;
        assert_eq!(family, json!({"parent_id": boss.agent_id, "root_id": boss.agent_id, "owner": "alice"}));
    }
    for definition in ["auditor", "general"] {
        agent.refused_spawn(json!({"definition": definition, "prompt": "Help"})).await.is("42501");
    }
    agent.refused_spawn(json!({"definition": "helper", "parent_id": stranger})).await.is("42501");
    let visible =
        agent.column("SELECT name FROM agent_definitions WHERE name IN ('helper', 'auditor')", &[]).await;
    assert_eq!(visible, json!(["helper"]));

    let limits = "SELECT budget_usd, timeout_seconds FROM agents WHERE id = $1";
    for (asked, given) in [((9.0, 900), (0.5, 100)), ((0.1, 10), (0.1, 10)), ((0.5, 0), (0.5, 100))] {
        let child = agent
            .spawn(json!({"definition": "helper", "budget_usd": asked.0, "timeout_seconds": asked.1}))
            .await;
        assert_eq!(
            alice.row(limits, &[&child]).await,
            json!({"budget_usd": given.0, "timeout_seconds": given.1})
        );
    }
}

#[tokio::test]
async fn an_owners_limits_bound_how_deep_and_wide_agents_spawn() {
    let db = Postgres::start().await;
    let (alice, admin) = (db.owner("alice").await, db.admin().await);
    let limit = "SELECT set_owner_limits('alice', $1)";
    alice.refused(limit, &[&json!({"max_depth": 100})]).await.is("42501");
    admin.rows(limit, &[&json!({"max_depth": 1, "max_descendants": 2})]).await;
    let root = alice.live_agent(&db, json!({}), json!({})).await;
    let again = json!({"definition": "live", "prompt": "Go on"});

    let three_at_once = "SELECT spawn_agent('Go on', 'live') FROM generate_series(1, 3)";
    root.session.refused(three_at_once, &[]).await.is("54000").mentions("max_descendants");
    let child = alice.start_run(&db, root.session.spawn(again.clone()).await).await;
    child.session.refused_spawn(again.clone()).await.is("54000").mentions("max_depth");
    root.session.spawn(again.clone()).await;
    root.session.refused_spawn(again).await.is("54000").mentions("max_descendants");
}

#[tokio::test]
async fn rights_follow_current_user_and_members_of_an_owner_share_its_trees() {
    let db = Postgres::start().await;
    let (alice, bob) = (db.owner("alice").await, db.owner("bob").await);
    let (colleague, visitor) =
        (db.member("colleague", "alice").await, db.member("visitor", "pg_monitor").await);
    alice
        .execute("CREATE FUNCTION open_case() RETURNS uuid SECURITY DEFINER RETURN agents.spawn_agent()")
        .await;

    let case = uuid(&bob.value("SELECT open_case()", &[]).await);

    for reader in [&alice, &colleague, &db.admin().await] {
        assert_eq!(reader.value("SELECT owner FROM agents WHERE id = $1", &[&case]).await, "alice");
        assert_eq!(reader.status(case).await["status"], "idle");
    }
    let (superuser, seen) = (db.superuser().await, "SELECT count(*) FROM agents");
    let deputy = db.member("deputy", "colleague").await;
    assert_eq!(deputy.value(seen, &[]).await, 1);
    superuser.execute("GRANT agents_user TO deputy; REVOKE alice FROM colleague").await;
    superuser.execute("CREATE ROLE aloof NOINHERIT IN ROLE alice ROLE bob").await;
    assert_eq!((deputy.value(seen, &[]).await, bob.value(seen, &[]).await), (json!(0), json!(0)));
    assert_eq!(visitor.refused_spawn(json!({})).await.code, "42501");
    let identity = "SELECT current_agent_id() AS id, current_agent_run_id() AS run,
                           current_agent_type() AS type, current_end_user() AS end_user";
    assert_eq!(
        visitor.row(identity, &[]).await,
        json!({"id": null, "run": null, "type": null, "end_user": null})
    );
}

#[tokio::test]
async fn short_ids_tell_a_databases_agents_apart_and_name_none_of_anothers() {
    let mut short_ids = std::collections::HashSet::new();
    for db in [Postgres::start().await, Postgres::start().await] {
        let spawn = "SELECT left(unnest(spawn_agents(array_fill('Hi'::text, '{20}')))::text, 8)";
        let ids = db.owner("alice").await.column(spawn, &[]).await;
        short_ids.extend(ids.as_array().unwrap().iter().map(ToString::to_string));
    }
    assert_eq!(short_ids.len(), 40);
}
