//! What a trigger costs the writers of its table, how a backfill scales, and how fast rows are filled.

use std::time::{Duration, Instant};

use pg_agents_tests::Session;

use crate::Size;
use crate::figure::{Figure, Findings, Target, median, rounded};
use crate::rig::{Rig, number, timed};

const ROUNDS: usize = 7;

fn table(name: &str) -> String {
    format!("CREATE TABLE {name} (id int PRIMARY KEY, body text, summary text, views int DEFAULT 0)")
}

fn rows(name: &str, count: usize) -> String {
    format!(
        "INSERT INTO {name} SELECT n, 'Ticket ' || n || repeat(' word', 40) FROM generate_series(1, {count}) n"
    )
}

fn trigger(name: &str, backfill: bool) -> String {
    format!(
        r#"SELECT create_agent_trigger('{name}', '{name}', 'basic', '{{"prompt": "Sum up", "events": ["insert", "update"],
               "columns": ["body"], "write": {{"text": "summary"}}, "budget_usd": 1000, "backfill": {backfill}}}')"#
    )
}

/// The seconds for: one insert of many rows, one update of them, and as many single inserts and updates as a fiftieth.
async fn write_costs(owner: &Session, name: &str, count: usize) -> [f64; 4] {
    owner.execute(&format!("TRUNCATE {name}")).await;
    let mut costs = [timed(owner, &rows(name, count)).await, 0.0, 0.0, 0.0];
    costs[1] = timed(owner, &format!("UPDATE {name} SET views = views + 1")).await;
    for id in count + 1..=count + count / 50 {
        costs[2] += timed(owner, &format!("INSERT INTO {name} VALUES ({id}, 'Ticket')")).await;
        costs[3] += timed(owner, &format!("UPDATE {name} SET views = 1 WHERE id = {id}")).await;
    }
    costs
}

/// No worker runs, so that this is the writer's own work. The two tables take turns.
pub async fn writers(size: Size) -> Findings {
    let (rig, count) = (Rig::start().await, size.pick(50_000, 100));
    rig.owner.execute(&[table("plain"), table("watched"), trigger("watched", false)].join(";")).await;
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        rounds.push([
            write_costs(&rig.owner, "plain", count).await,
            write_costs(&rig.owner, "watched", count).await,
        ]);
    }
    let noted = number(&rig.owner, "SELECT count(*) FROM trigger_rows WHERE state = 'pending'").await;
    assert_eq!(noted, (count + count / 50) as f64, "rows that were noted");

    let figure = |name, n: usize, bound| {
        let [plain, watched] =
            [0, 1].map(|side| median(rounds.iter().map(|round| round[side][n] * 1e3).collect()));
        Figure::new(name, watched, ("no trigger", plain), Target::AtMost(bound))
    };
    let figures = vec![
        figure("Inserting 50,000 rows into a table with a trigger (ms)", 0, 3.0),
        figure("Inserting 1,000 rows there, a commit each (ms)", 2, 3.0),
        figure("Updating another column of 50,000 rows (ms)", 1, 1.2),
        figure("Updating another column of 1,000 rows, a commit each (ms)", 3, 1.2),
    ];
    Findings { figures, notes: Vec::new() }
}

/// Makes a table of `count` rows, and returns the statement that has a trigger fill them.
pub async fn prepare_backfill(rig: &Rig, name: &str, count: usize) -> String {
    timed(&rig.owner, &format!("{}; {}; ANALYZE {name}", table(name), rows(name, count))).await;
    trigger(name, true)
}

/// Asserts that each row was written, with one call since the model had given `before` answers.
pub async fn assert_filled(rig: &Rig, name: &str, before: usize, count: usize) {
    let written =
        number(&rig.owner, &format!("SELECT count(*) FROM {name} WHERE summary = 'Done: Sum up'")).await;
    assert_eq!(
        (written, rig.model.tally().answers - before),
        (count as f64, count),
        "rows written, and calls"
    );
}

/// Fills a table while a writer updates its rows. Returns the seconds that took, and the writer's longest wait.
async fn backfill(rig: &Rig, name: &str, count: usize) -> [f64; 2] {
    eprintln!("Filling {count} rows");
    let start = prepare_backfill(rig, name, count).await;
    let (writer, before, mut longest) = (rig.db.login("bench").await, rig.model.tally().answers, 0.0_f64);
    // The flush of a commit is not a wait for us.
    writer.execute("SET synchronous_commit = off").await;
    let write = async {
        for n in 0.. {
            // Near the rows that are being written, so as to meet their locks.
            let id = (rig.model.tally().answers - before).saturating_sub(n * 37 % 300).max(1);
            longest = longest
                .max(timed(&writer, &format!("UPDATE {name} SET views = views + 1 WHERE id = {id}")).await);
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    let began = Instant::now();
    let fill = async {
        timed(&rig.owner, &start).await;
        rig.drained(before + count).await;
    };
    tokio::select! {
        () = write => {}
        () = fill => {}
    }
    let seconds = began.elapsed().as_secs_f64();
    assert_filled(rig, name, before, count).await;
    [seconds, longest]
}

pub async fn fills(size: Size) -> Findings {
    let (warm_up, count) = size.pick((200, 10_000), (2, 5));
    let rig = Rig::start().await;
    let _worker = rig.worker().start().await;
    backfill(&rig, "warm", warm_up).await;
    let plain: f64 = rig.run_tickets(count).await.iter().sum();
    let [few, _] = backfill(&rig, "few", count).await;
    let [many, longest] = backfill(&rig, "many", 10 * count).await;

    let rate = |seconds| count as f64 / seconds;
    let figures = vec![
        Figure::new("Backfilling 100,000 rows (s)", many, ("10,000", few), Target::AtMost(12.0)),
        Figure::new(
            "Longest write during that backfill (ms)",
            longest * 1e3,
            ("the limit", 100.0),
            Target::AtMost(1.0),
        ),
        Figure::new(
            "Rows filled by a trigger (a second)",
            rate(few),
            ("plain one-call agents", rate(plain)),
            Target::AtLeast(0.6),
        ),
    ];
    Findings {
        figures,
        notes: vec![format!("The larger backfill wrote {} rows a second.", rounded(rate(many / 10.0)))],
    }
}
