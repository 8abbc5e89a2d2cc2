//! From a spawn's commit to its first model call: in the worker beside DBOS, and in each sandbox.

use std::process::Stdio;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use pg_agents_tests::{Session, promptly, uuid};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

use crate::Size;
use crate::dbos::{self, Dbos, Tuning};
use crate::figure::{Figure, Findings, Target, median, rounded};
use crate::floor::{COMMITS_TO_START, Floor};
use crate::rig::{Rig, spawn_tickets};

/// The first few starts fill caches, and are left out.
pub const WARM_UP: usize = 2;
const BURST: usize = 8;

const BARE_DOCKER: &str = "docker run --rm --pull never --network none pg-agents/agent echo up";
const BARE_BUBBLEWRAP: &str = "bwrap --unshare-all --die-with-parent --cap-drop ALL --ro-bind /usr /usr \
    --ro-bind-try /bin /bin --ro-bind-try /lib /lib --ro-bind-try /lib64 /lib64 --proc /proc --dev /dev \
    --tmpfs /tmp echo up";

pub fn settled_median(mut times: Vec<f64>) -> f64 {
    median(times.split_off(WARM_UP))
}

/// The milliseconds from sending the COMMIT of `statement` until the model has had this many calls.
async fn commit_to_call(rig: &Rig, session: &Session, statement: &str, calls: usize) -> f64 {
    let before = rig.model.tally().answers;
    session.execute(&format!("BEGIN; {statement}")).await;
    // The last start is over by now, and this one comes at any point of a poll.
    tokio::time::sleep(Duration::from_micros(rand::random_range(20_000..50_000))).await;
    let sent = Instant::now();
    session.execute("COMMIT").await;
    (rig.model.answered(before + calls).await.arrived - sent).as_secs_f64() * 1e3
}

/// Times the start of one `basic` agent, and sees it complete.
pub async fn basic_ms(rig: &Rig) -> f64 {
    let ms = commit_to_call(rig, &rig.owner, &spawn_tickets(1, 1), 1).await;
    let newest = "SELECT id FROM agents_private.agents WHERE owner = 'bench' AND user_id IS NULL
                  ORDER BY owner DESC, user_id DESC, tick DESC LIMIT 1";
    let agent = uuid(&rig.superuser.value(newest, &[]).await);
    assert_eq!(rig.owner.completed(agent).await["text"], "Done: Ticket 1");
    ms
}

pub async fn basic(size: Size) -> Findings {
    let rounds = WARM_UP + size.pick(100, 1);
    let rig = Rig::start().await;
    let floor = Floor::of(&rig.db, size).await;
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());

    let worker = rig.worker().start().await;
    for _ in 0..rounds {
        ours.push(basic_ms(&rig).await);
    }
    rig.assert_done(rounds).await;
    drop(worker);

    let dbos = Dbos::start(&rig, "dbos", Tuning { processes: 1, concurrency: 0, poll_ms: 10 }).await;
    for round in 1..=rounds {
        theirs.push(commit_to_call(&rig, &dbos.database.session, &dbos::enqueue(1), 1).await);
        dbos.drained(rounds + round).await;
    }
    dbos.assert_done(rounds).await;

    let baseline = ("DBOS, 10 ms poll", settled_median(theirs));
    let figure =
        Figure::new("Commit to first call, basic (ms)", settled_median(ours), baseline, Target::AtMost(0.5));
    Findings {
        figures: vec![figure.with_floor(floor.commit_ms * COMMITS_TO_START)],
        notes: vec![floor.note()],
    }
}

/// The milliseconds until a sandbox's program prints. Its removal is not counted, as ours is not.
async fn bare_ms(command: &str) -> f64 {
    let words = Vec::from_iter(command.split_whitespace());
    let began = Instant::now();
    let process = Command::new(words[0]).args(&words[1..]).stdout(Stdio::piped()).spawn();
    let mut process = process.unwrap_or_else(|error| panic!("{command}: {error}"));
    let mut lines = BufReader::new(process.stdout.take().expect("its output")).lines();
    let line = promptly(command, lines.next_line()).await.expect("its output");
    let ms = began.elapsed().as_secs_f64() * 1e3;
    assert!(process.wait().await.is_ok_and(|status| status.success()), "{command} failed");
    assert_eq!(line.as_deref(), Some("up"), "{command}");
    ms
}

/// `bounds` are for a start in a spare, and for the first start of its shape.
async fn sandboxed(
    size: Size,
    backend: &str,
    bare_command: &str,
    rounds: usize,
    bounds: [f64; 2],
) -> Findings {
    let rounds = WARM_UP + size.pick(rounds, 1);
    let rig = Rig::start().await;
    let floor = Floor::of(&rig.db, size).await;
    let worker =
        rig.worker().flag("--sandbox", backend).flag("--allow-unenforced-limits", true).start().await;
    rig.owner.define("boxed", json!({"sandbox": "isolated"})).await;
    let start_ms = async |definition: &str, name: String| {
        let spawn = format!("SELECT spawn_agent('Ticket {name}', '{definition}', name => '{name}')");
        let ms = commit_to_call(&rig, &rig.owner, &spawn, 1).await;
        let agent = uuid(&rig.owner.value("SELECT id FROM agents WHERE name = $1", &[&name]).await);
        rig.owner.completed(agent).await;
        rig.drained(rig.model.tally().answers).await;
        ms
    };

    let (mut ours, mut firsts, mut bare) = (Vec::new(), Vec::new(), Vec::new());
    for round in 1..=rounds {
        bare.push(bare_ms(bare_command).await);
        rig.owner.define("novel", json!({"sandbox": "isolated", "disk_mb": round})).await;
        firsts.push(start_ms("novel", format!("first {round}")).await);
        ours.push(start_ms("boxed", format!("again {round}")).await);
        // So that the start of the next spare does not slow the baseline.
        worker.spares(usize::from(round > 1)).await;
    }
    let bare_burst = join_all([bare_command; BURST].map(bare_ms)).await.into_iter().fold(0.0, f64::max);
    let burst = format!("SELECT spawn_agent('Ticket ' || n, 'boxed') FROM generate_series(1, {BURST}) n");
    let burst = commit_to_call(&rig, &rig.owner, &burst, BURST).await;
    rig.drained(2 * rounds + BURST).await;
    rig.assert_done(2 * rounds + BURST).await;

    let (bare, commits) = (settled_median(bare), floor.commit_ms * COMMITS_TO_START);
    let figure = |which, times, bound| {
        let name = format!("Commit to first call, {backend}{which} (ms)");
        Figure::new(&name, settled_median(times), ("bare start", bare), Target::AtMost(bound))
    };
    let [burst, bare_burst] = [burst, bare_burst].map(rounded);
    Findings {
        figures: vec![
            figure("", ours, bounds[0]).with_floor(commits),
            figure(" with no spare", firsts, bounds[1]).with_floor(bare + commits),
        ],
        notes: vec![
            format!(
                "The last of {BURST} at once, with one spare, took {burst} ms, and the last of {BURST} bare starts {bare_burst} ms."
            ),
            floor.note(),
        ],
    }
}

pub async fn docker(size: Size) -> Findings {
    sandboxed(size, "docker", BARE_DOCKER, 15, [0.25, 1.25]).await
}

pub async fn bubblewrap(size: Size) -> Findings {
    sandboxed(size, "bubblewrap", BARE_BUBBLEWRAP, 50, [3.0, 3.0]).await
}
