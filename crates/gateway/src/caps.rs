//! The output caps of the built-in loop's calls. A call reserves its whole cap, and is charged it if its worker dies.
//! So the cap follows the definition's recent replies, and a reply that it cuts is asked for again with a larger one.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use store::model::Model;
use uuid::Uuid;
use wire::classify::{Class, Classified};
use wire::dialect::Dialect;

use crate::sample_calls::{LEAST_REPLIES, SampleCalls};

/// Responses takes no lower cap.
pub(crate) const LEAST_CAP: u64 = 16;
/// For a program's call that names no cap. Nearly every model accepts it.
const USUAL_CAP: u64 = 8_192;
/// Until a definition has had replies.
const FIRST_CAP: u64 = 4_096;
/// OpenAI advises room for 25,000 tokens of reasoning, and some of Anthropic's models take no more than this.
const HIGHEST_CAP: u64 = 32_000;
/// There is no 16,384. Replies that come near 8,192 have a heavy tail, and one cut at twice that wastes too much.
const LEARNED_CAPS: [u64; 6] = [1_024, 2_048, FIRST_CAP, USUAL_CAP, HIGHEST_CAP, 64_000];
const REMEMBERED_REPLIES: usize = 1_024;
/// 8 MB at most.
const REMEMBERED_DEFINITIONS: usize = 2_048;

/// The lowest cap that would lose under 2% of the output, and of the calls, even if every reply were twice as long.
fn learned_cap(replies: &VecDeque<u32>) -> u64 {
    let (count, total) = (replies.len() as u64, replies.iter().copied().map(u64::from).sum::<u64>());
    let is_enough = |&cap: &u64| {
        // A few replies say little of the tail, so going below the first cap takes a wider margin.
        let margin = if cap < FIRST_CAP { 2 + 256 / (count + 8) } else { 2 };
        let cut = replies.iter().filter(|&&tokens| u64::from(tokens) * margin > cap).count() as u64;
        (cap >= FIRST_CAP || count >= LEAST_REPLIES as u64) && 50 * cut * cap <= total && 50 * cut <= count
    };
    LEARNED_CAPS.into_iter().find(is_enough).unwrap_or(u64::MAX)
}

/// What one definition's calls to one model have shown.
struct History {
    /// Output tokens, the latest first.
    replies: VecDeque<u32>,
    /// How many of them have come since `cap` was computed.
    unread: usize,
    cap: u64,
    /// The provider took this cap after it had rejected a higher one.
    accepted: u64,
    sample_calls: Arc<SampleCalls>,
}

impl Default for History {
    fn default() -> History {
        History {
            replies: VecDeque::new(),
            unread: 0,
            cap: FIRST_CAP,
            accepted: u64::MAX,
            sample_calls: Arc::default(),
        }
    }
}

impl History {
    fn add(&mut self, tokens: u64) {
        self.replies.truncate(REMEMBERED_REPLIES - 1);
        self.replies.push_front(tokens.try_into().unwrap_or(u32::MAX));
        self.unread += 1;
        // A short reply can only lower the cap, which can wait.
        if tokens * 2 > self.cap || self.unread * 16 >= self.replies.len() {
            (self.cap, self.unread) = (learned_cap(&self.replies), 0);
        }
    }
}

/// An owner's account, a definition, and a model's revision. Owners share the built-in definitions.
type Key = (Uuid, i64, i64);

/// Each worker learns by itself, so learning costs Postgres nothing.
#[derive(Default)]
pub struct LearnedCaps(Mutex<HashMap<Key, Arc<Mutex<History>>>>);

impl LearnedCaps {
    pub fn for_loop(&self, owner_account: Uuid, definition: i64, model: &Model) -> Arc<LoopCap> {
        let (mut known, key) = (self.0.lock(), (owner_account, definition, model.revision));
        if known.len() >= REMEMBERED_DEFINITIONS && !known.contains_key(&key) {
            known.retain(|_, history| Arc::strong_count(history) > 1);
        }
        Arc::new(LoopCap { history: known.entry(key).or_default().clone(), search: Mutex::default() })
    }
}

/// The caps that one request may have.
#[derive(Clone, Copy)]
pub(crate) struct CapRange {
    lowest: u64,
    pub usual: u64,
    highest: u64,
}

impl CapRange {
    /// `input_tokens` is an upper bound.
    pub fn of(model: &Model, dialect: Dialect, input_tokens: u64) -> CapRange {
        let window = model.context_window.filter(|_| dialect.counts_cap_against_context());
        let highest = model.max_output_tokens.unwrap_or(HIGHEST_CAP);
        let usual = window.map_or(USUAL_CAP, |window| (window / 5).clamp(LEAST_CAP, USUAL_CAP)).min(highest);
        let highest =
            window.map_or(highest, |window| window.saturating_sub(input_tokens).clamp(usual, highest));
        // Asking again pays for the input again, and a cap far below the input's cost saves little.
        let lowest = if cap_bounds_bill(model, dialect) { (input_tokens / 8).min(usual) } else { usual };
        CapRange { lowest, usual, highest }
    }

    /// Enough for a long reply with its reasoning.
    pub fn roomy(&self) -> u64 {
        self.highest.min(HIGHEST_CAP)
    }
}

/// If it does not, a lower cap saves nothing for sure.
pub(crate) fn cap_bounds_bill(model: &Model, dialect: Dialect) -> bool {
    model.largest_output_tokens.is_none() && dialect != Dialect::Xai
}

/// The cap of one attempt.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Choice {
    pub cap: u64,
    /// A budget that pays for less than this would only buy another cut reply.
    pub least: u64,
    usual: u64,
    highest: u64,
}

/// What came of an attempt.
#[derive(Clone, Copy)]
pub(crate) struct Trial {
    pub class: Class,
    pub is_error: bool,
    pub output_tokens: Option<u64>,
    /// The cap as it was sent, with any thinking budget.
    pub sent_cap: u64,
    pub was_lowered: bool,
}

impl Trial {
    pub fn of(answer: &Classified, sent_cap: u64, was_lowered: bool) -> Trial {
        let output_tokens = answer.reply.as_ref().and_then(|reply| Some(reply.usage?.output));
        Trial {
            class: answer.class,
            is_error: answer.error_status.is_some(),
            output_tokens,
            sent_cap,
            was_lowered,
        }
    }
}

#[derive(Default)]
struct Search {
    is_summary: bool,
    /// The highest cap that has cut this call's reply.
    cut_at: Option<u64>,
    /// What is left to try after the provider rejected a cap, and whether that is a limit of the model's.
    ceiling: Option<(u64, bool)>,
    /// The last call was cut at the highest cap. The model may be repeating itself, so it gets only half of that.
    has_run_away: bool,
    asks_again: bool,
}

/// Chooses the caps of one run's calls to one model.
pub struct LoopCap {
    history: Arc<Mutex<History>>,
    search: Mutex<Search>,
}

impl LoopCap {
    pub fn begin_call(&self, is_summary: bool) {
        let mut search = self.search.lock();
        *search = Search { is_summary, has_run_away: search.has_run_away, ..Search::default() };
    }

    /// The cap that the definition's replies have taught so far.
    pub(crate) fn learned(&self) -> u64 {
        self.history.lock().cap
    }

    /// The direct calls that go ahead of a batch, while too few replies are known.
    pub(crate) fn sample_calls(&self) -> Option<Arc<SampleCalls>> {
        let history = self.history.lock();
        (history.replies.len() < LEAST_REPLIES).then(|| history.sample_calls.clone())
    }

    /// A call that has waited is planned again, and so gets what has been learned meanwhile.
    pub(crate) fn choose(&self, range: CapRange) -> Choice {
        let (search, history) = (self.search.lock(), self.history.lock());
        let ceiling = search.ceiling.map_or(history.accepted, |(cap, _)| cap);
        let highest = (range.highest.min(ceiling) >> u8::from(search.has_run_away)).max(range.usual);
        let wanted = match search.cut_at {
            _ if search.has_run_away => highest,
            Some(cut_at) if cut_at * 16 < highest => cut_at * 8,
            Some(_) => highest,
            None if search.is_summary => history.cap.max(range.usual),
            None => history.cap,
        };
        let cap = wanted.clamp(range.lowest, highest);
        Choice { cap, least: search.cut_at.map_or(0, |cut_at| cut_at + 1), usual: range.usual, highest }
    }

    /// Learns from an attempt, and returns whether it is to be discarded and made again with another cap.
    pub(crate) fn review(&self, choice: Choice, trial: Trial) -> bool {
        let mut search = self.search.lock();
        let is_below_usual = choice.cap < choice.usual;
        let is_near_cap = trial.output_tokens.is_none_or(|tokens| tokens * 2 > trial.sent_cap);
        let is_cut_by_cap = match trial.class {
            // A server may have a limit of its own, or leave reasoning out of its count.
            Class::Cut => is_below_usual || is_near_cap,
            // Ollama's Responses reports a cut reply as whole.
            Class::Reply => is_below_usual && trial.output_tokens == Some(trial.sent_cap),
            _ => false,
        };
        search.asks_again = match trial.class {
            Class::BadRequest | Class::Overflow if trial.is_error && choice.cap > choice.usual => {
                search.ceiling = Some((choice.cap / 2, trial.class == Class::BadRequest));
                true
            }
            Class::Reply | Class::Cut if trial.was_lowered && is_cut_by_cap => false,
            Class::Reply | Class::Cut if is_cut_by_cap && choice.cap < choice.highest => {
                search.cut_at = Some(choice.cap);
                // Its length is known only much later, and meanwhile a whole batch would be cut at the same cap.
                if is_near_cap && !search.is_summary {
                    self.history.lock().add(choice.cap + 1);
                }
                true
            }
            Class::Reply | Class::Cut => {
                search.has_run_away = is_cut_by_cap;
                let mut history = self.history.lock();
                if let Some((accepted, true)) = search.ceiling {
                    history.accepted = accepted;
                }
                trial.output_tokens.filter(|_| !search.is_summary).into_iter().for_each(|it| history.add(it));
                false
            }
            _ => false,
        };
        search.asks_again
    }

    /// A reply has been paid for to learn that this call needs a higher cap, and only this run knows.
    pub fn is_raising(&self) -> bool {
        self.search.lock().cut_at.is_some()
    }

    /// What `review` last returned, once.
    pub(crate) fn take_asks_again(&self) -> bool {
        std::mem::take(&mut self.search.lock().asks_again)
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    const RANGE: CapRange = CapRange { lowest: 0, usual: USUAL_CAP, highest: HIGHEST_CAP };

    fn new_loop() -> LoopCap {
        LoopCap { history: Arc::default(), search: Mutex::default() }
    }

    /// The caps that are sent for a reply of this length, to a model that takes none above `limit`.
    fn caps_for(cap: &LoopCap, tokens: u64, limit: u64) -> Vec<u64> {
        cap.begin_call(false);
        let mut caps = Vec::new();
        loop {
            let choice = cap.choose(RANGE);
            caps.push(choice.cap);
            let is_error = choice.cap > limit;
            let class = match tokens > choice.cap {
                _ if is_error => Class::BadRequest,
                true => Class::Cut,
                false => Class::Reply,
            };
            let output_tokens = Some(tokens.min(choice.cap));
            if !cap.review(
                choice,
                Trial { class, is_error, output_tokens, sent_cap: choice.cap, was_lowered: false },
            ) {
                return caps;
            }
        }
    }

    fn log_normal(random: &mut StdRng, median: f64, sigma: f64) -> f64 {
        let (radius, angle): (f64, f64) = (1.0 - random.random::<f64>(), random.random());
        median * (sigma * (-2.0 * radius.ln()).sqrt() * (std::f64::consts::TAU * angle).cos()).exp()
    }

    fn pareto(random: &mut StdRng, least: f64, alpha: f64) -> f64 {
        least * (1.0 - random.random::<f64>()).powf(-1.0 / alpha)
    }

    #[test]
    fn under_three_percent_of_the_output_is_asked_for_again_whatever_the_tail() {
        type Length = fn(&mut StdRng, u32) -> f64;
        let kinds: [(&str, Length); 8] = [
            ("labels", |random, _| log_normal(random, 30.0, 1.0)),
            ("paragraphs", |random, _| log_normal(random, 200.0, 1.0)),
            ("mixed", |random, _| log_normal(random, 300.0, 1.5)),
            ("thinking", |random, _| log_normal(random, 2_000.0, 1.0)),
            ("pareto 2", |random, _| pareto(random, 100.0, 2.0)),
            ("pareto 1.2", |random, _| pareto(random, 50.0, 1.2)),
            ("a few long", |random, _| if random.random_bool(0.02) { 9_000.0 } else { 150.0 }),
            ("a change", |random, row| log_normal(random, if row < 1_000 { 50.0 } else { 3_000.0 }, 0.5)),
        ];
        let mut worst = 0.0_f64;
        for (name, length) in kinds {
            let shares = (0..10).map(|seed| {
                let (random, cap) = (&mut StdRng::seed_from_u64(seed), new_loop());
                let (mut used, mut discarded) = (0, 0);
                for row in 0..2_000 {
                    let tokens = (length(random, row) as u64).clamp(1, 30_000);
                    discarded += caps_for(&cap, tokens, u64::MAX).iter().rev().skip(1).sum::<u64>();
                    used += tokens;
                }
                discarded as f64 / (used + discarded) as f64
            });
            let share = shares.fold(0.0, f64::max);
            println!("{name}: {:.2}% at worst", share * 100.0);
            worst = worst.max(share);
        }
        assert!(worst < 0.03);
    }

    #[test]
    fn short_replies_lower_the_cap_and_long_ones_raise_it() {
        let cap = new_loop();
        let caps: Vec<_> = (0..400).flat_map(|_| caps_for(&cap, 300, u64::MAX)).collect();
        assert_eq!((caps.len(), caps[0], caps[399]), (400, FIRST_CAP, 1_024));

        let cap = new_loop();
        assert_eq!(caps_for(&cap, 20_000, u64::MAX), [FIRST_CAP, HIGHEST_CAP]);
        assert_eq!(caps_for(&cap, 20_000, u64::MAX), [HIGHEST_CAP]);
    }

    #[test]
    fn a_rejected_cap_is_halved_and_not_sent_again() {
        let cap = new_loop();
        assert_eq!(caps_for(&cap, 12_000, 16_384), [FIRST_CAP, HIGHEST_CAP, 16_000]);
        assert_eq!(caps_for(&cap, 12_000, 16_384), [16_000]);
        assert_eq!(caps_for(&new_loop(), 100, 0), [FIRST_CAP]);
        assert_eq!(caps_for(&new_loop(), 9_000, USUAL_CAP), [FIRST_CAP, HIGHEST_CAP, 16_000, USUAL_CAP]);
    }

    #[test]
    fn a_model_that_never_stops_gets_the_highest_cap_once() {
        let cap = new_loop();
        let caps: Vec<_> = (0..3).flat_map(|_| caps_for(&cap, 1 << 20, u64::MAX)).collect();
        assert_eq!(caps, [FIRST_CAP, HIGHEST_CAP, 16_000, 16_000]);
    }
}
