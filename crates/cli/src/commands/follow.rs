//! Following an agent while it works: showing its steps, taking answers, and saying why it stands still.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use client::database::{Database, Row};
use client::format::{excerpt, usd};
use client::progress::{PROGRESS, Progress};
use client::rows::Outcome;
use client::terminal::{Stream, Style};
use client::waits::{WAITS, Wait};
use pg::params;
use uuid::Uuid;

use super::bar::Bar;
use super::draft::{Draft, DraftView};
use super::feed::Feed;
use super::keyboard::Keyboard;
use super::requests::{self, Request};

pub const NO_WORKER: &str = "No worker is alive, so nothing runs. Start one with `pg-agents worker`.";
const SHORTEST_PAUSE: Duration = Duration::from_millis(150);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const STEP_WIDTH: usize = 100;
/// The steps of fewer children say enough by themselves.
const SMALLEST_BATCH: u64 = 5;

pub struct Follower {
    top: Uuid,
    announced: HashSet<Uuid>,
    prompted_for: Option<Uuid>,
    had_worker: bool,
    /// Each is printed once, since a batch may wait for its budget again after every call.
    reasons: HashSet<String>,
    /// `None` if the last pause was cut short, as by a typed line. Time asleep must not count as reading.
    woke: Option<Instant>,
    bar: Bar,
    draft: DraftView,
}

impl Follower {
    pub fn new(top: Uuid) -> Follower {
        Follower {
            top,
            announced: HashSet::new(),
            prompted_for: None,
            had_worker: true,
            reasons: HashSet::new(),
            woke: Some(Instant::now()),
            bar: Bar::default(),
            draft: DraftView::default(),
        }
    }

    /// Sleeps until the next poll. A large tree takes long to read, and so is read less often.
    pub async fn pause(&mut self, db: &Database) -> anyhow::Result<()> {
        let has_worker = db.live_workers().await? > 0;
        if std::mem::replace(&mut self.had_worker, has_worker) && !has_worker {
            Style::Yellow.eprint(NO_WORKER);
        }
        for wait in db.many_lookups::<Wait>(WAITS, params![self.top]).await? {
            if self.reasons.insert(wait.reason.clone()) {
                Style::Yellow.eprint(&wait.value);
            }
        }
        let reading = self.woke.take().map(|woke| woke.elapsed()).unwrap_or_default();
        tokio::time::sleep((reading * 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
        self.woke = Some(Instant::now());
        Ok(())
    }

    /// Shows how far the agent's children have come, if it has a batch of them at work, and otherwise its draft.
    pub async fn show_progress(&mut self, db: &Database) -> anyhow::Result<()> {
        match db.rows::<Progress>(PROGRESS, params![self.top]).await?.pop() {
            Some(progress) if progress.total >= SMALLEST_BATCH && progress.unfinished > 0 => {
                self.bar.show(&progress)
            }
            _ => self.draft.show(Draft::read(db, self.top).await?),
        }
        Ok(())
    }

    /// Prints each pending request once, with the command that resolves it.
    pub async fn announce_requests(&mut self, db: &Database) -> anyhow::Result<()> {
        for request in requests::in_tree(db, self.top).await? {
            if self.announced.insert(request.id) {
                Style::Yellow.eprint(request.describe());
                Stream::Err.say(format!("  It waits for: {}", request.command()));
            }
        }
        Ok(())
    }

    /// The oldest pending request, which typed lines go to. It is printed unless it is the one shown last.
    pub async fn current_request(
        &mut self,
        db: &Database,
        keyboard: &mut Keyboard,
    ) -> anyhow::Result<Option<Row<Request>>> {
        let Some(request) = requests::in_tree(db, self.top).await?.into_iter().next() else {
            return Ok(None);
        };
        if self.prompted_for.replace(request.id) != Some(request.id) {
            keyboard.forget_typing();
            Style::Yellow.eprint(request.describe());
            keyboard.prompt(request.prompt());
        }
        Ok(Some(request))
    }

    /// If the line is not accepted, prints why. The request is then shown again.
    pub async fn resolve(&mut self, db: &Database, request: &Request, line: &str) {
        if let Err(error) = request.resolve(db, line).await {
            Style::Red.eprint(format!("{error:#}"));
            self.show_request_again();
        }
    }

    pub fn show_request_again(&mut self) {
        self.prompted_for = None;
    }

    /// Prints each step from `feed` on one line of stderr. On a terminal, it also takes answers and decisions.
    pub async fn until_done(mut self, db: &Database, mut feed: Option<Feed>) -> anyhow::Result<Row<Outcome>> {
        let mut keyboard = Some(Keyboard::new()).filter(|keyboard| keyboard.is_terminal);
        let started = Instant::now();
        loop {
            // Before the steps, so that the last of them is not missed.
            let outcome = db.outcome(self.top).await?;
            if let Some(feed) = &mut feed {
                self.print_steps(db, feed, started.elapsed()).await?;
            }
            if outcome.is_final() {
                return Ok(outcome);
            }
            if let Some(typing) = &mut keyboard
                && let Some(request) = self.current_request(db, typing).await?
            {
                // The request may be resolved elsewhere meanwhile, so this does not wait for the line alone.
                let line = tokio::select! {
                    line = typing.line() => line?,
                    paused = self.pause(db) => { paused?; continue }
                };
                match line {
                    Some(line) => self.resolve(db, &request, &line).await,
                    None => keyboard = None,
                }
                continue;
            } else if keyboard.is_none() {
                self.announce_requests(db).await?;
            }
            if feed.is_some() {
                self.show_progress(db).await?;
            }
            self.pause(db).await?;
        }
    }

    async fn print_steps(&self, db: &Database, feed: &mut Feed, elapsed: Duration) -> anyhow::Result<()> {
        let (minutes, seconds) = (elapsed.as_secs() / 60, elapsed.as_secs() % 60);
        for entry in feed.poll(db).await?.iter().filter(|entry| entry.role != "system") {
            let margin = format!("{minutes:2}:{seconds:02} {:>8}  ", usd(entry.source.tree_cost_usd));
            for (label, text) in entry.parts() {
                let (speaker, text) =
                    (entry.speaker(self.top) + &entry.side_label(), excerpt(&text, STEP_WIDTH));
                Stream::Err.line(&[
                    Style::Dim.of(&margin),
                    label,
                    Style::Dim.of(speaker),
                    Style::Normal.of(text),
                ]);
            }
        }
        Ok(())
    }
}
