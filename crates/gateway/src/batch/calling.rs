//! A run's side of a batch: leaving a call for one, and reading the answers that earlier runs' calls got.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use runtime::transcript::Entry;
use store::batch_apis::{BatchAnswer, CallOutcome};
use store::tickets::BatchApi;
use tokio::time::Instant;
use wire::classify::{Class, Classified, classify};

use crate::answer::{Answer, ProviderFailure};
use crate::call::{Call, Outcome};
use crate::caps::Trial;
use crate::gateway::Gateway;
use crate::items::NewItems;
use crate::pooling::{Memo, Step};
use crate::refusal::{Refusal, RefusalKind};
use crate::repeats::Body;
use crate::request::Request;
use crate::sample_calls::Turn;

/// How many batches a call may expire in, go missing from, or fail in by the provider's fault.
const MAX_ATTEMPTS: usize = 3;

/// One run's use of batches. Several calls may lead to one event, as when a reply is cut or a request overflows.
/// Each took a run, and each run goes through the answers to the earlier ones again.
pub struct Batching {
    /// `None` if the agent has stopped using batches, and has only these answers left to read.
    choice: Option<BatchApi>,
    answers: Vec<(BatchAnswer, Memo)>,
}

impl Batching {
    pub fn new(choice: Option<BatchApi>, answers: Vec<BatchAnswer>) -> Batching {
        let with_memo = |mut answer: BatchAnswer| {
            let memo = serde_json::from_value(answer.memo.take()).unwrap_or_default();
            (answer, memo)
        };
        Batching { choice, answers: answers.into_iter().map(with_memo).collect() }
    }

    pub fn loop_memory(&self) -> Option<String> {
        self.answers.first().and_then(|(_, memo)| memo.memory.clone())
    }

    /// The model of the first unread answer for the event at `seq`.
    pub fn next_model(&self, seq: i32) -> Option<&str> {
        self.answers.iter().find(|(answer, _)| answer.seq == seq).map(|(answer, _)| answer.model.as_str())
    }

    fn take(&mut self, seq: Option<i32>, model: &str, step: &Step) -> Option<(BatchAnswer, Memo)> {
        let purpose = serde_json::json!(step.purpose);
        let is_for_call = |(answer, memo): &(BatchAnswer, Memo)| {
            Some(answer.seq) == seq && answer.model == model && memo.purpose == purpose
        };
        Some(self.answers.remove(self.answers.iter().position(is_for_call)?))
    }
}

enum Route {
    Answered(Answer),
    Direct,
    Pooled,
}

/// What an earlier call's end means for this one.
enum Reading {
    Final(Answer),
    /// The provider failed in these words, and another attempt may do better.
    Failed(String),
    NeedsAnotherCap,
}

impl Gateway {
    /// `None` means that the call waits for a batch, and that its agent is to sleep.
    pub async fn call_by_batch(
        self: &Arc<Self>,
        call: Call,
        batching: &mut Batching,
        step: Step,
    ) -> Option<Answer> {
        call.client.uses_batches.store(batching.choice.is_some(), Ordering::Relaxed);
        let mut turn = None;
        match self.route(&call, batching, &step, &mut turn).await {
            Ok(Route::Answered(answer)) => Some(answer),
            Ok(Route::Direct) => Some(self.call(call, None).await),
            Ok(Route::Pooled) => None,
            Err(refusal) => Some(refusal.into()),
        }
    }

    /// `turn` is set for a direct call that others wait for.
    async fn route(
        &self,
        call: &Call,
        batching: &mut Batching,
        step: &Step,
        turn: &mut Option<Turn>,
    ) -> Result<Route, Refusal> {
        let body = Body::new(call.api, &call.body, None);
        let mut request = Request::parse(call.api, &body)?;
        request.admit(&call.client.run, &call.headers)?;

        let (seq, mut failures, mut has_asked) = (call.items.lock().next_seq, 0, false);
        while let Some((answer, memo)) = batching.take(seq, &request.model, step) {
            has_asked = true;
            match self.read_answer(call, answer, memo).await? {
                Reading::Final(answer) => {
                    call.client.expect_no_call();
                    return Ok(Route::Answered(answer));
                }
                Reading::Failed(words) if failures + 1 == MAX_ATTEMPTS => {
                    let message = format!(
                        "the call got no reply in {MAX_ATTEMPTS} of the provider's batches: {words}. resume_agent tries again."
                    );
                    return Err(RefusalKind::BadUpstream.because(message));
                }
                Reading::Failed(_) => failures += 1,
                Reading::NeedsAnotherCap => {}
            }
        }

        let Some(choice) = batching.choice else { return Ok(Route::Direct) };
        let model = self.model(&request.model).await?;
        if model.replies.is_some() {
            return Ok(Route::Direct);
        }
        let may_sample = choice.has_many_tasks && !has_asked && !request.has_cap();
        if let Some(sample_calls) =
            call.cap.as_ref().and_then(|cap| cap.sample_calls()).filter(|_| may_sample)
            && model.batch_discount.is_some()
        {
            *turn = call.queue_for(sample_calls.take_turn()).await?;
            if turn.is_some() {
                return Ok(Route::Direct);
            }
        }
        self.find_media(&call.client.run, &mut request, &call.items, true).await?;
        self.reserve_for(call, &request, Instant::now(), Some(step)).await?;
        self.pooled.notify_one();
        Ok(Route::Pooled)
    }

    async fn read_answer(&self, call: &Call, answer: BatchAnswer, memo: Memo) -> Result<Reading, Refusal> {
        match answer.outcome {
            CallOutcome::Answered => {}
            CallOutcome::Lost => return Ok(Reading::Failed(answer.text)),
            // As the provider's fault, so that a fallback model takes the task.
            CallOutcome::Rejected => {
                return Ok(Reading::Final(RefusalKind::BadUpstream.because(answer.text).into()));
            }
        }
        let mut classified = classify(call.api, answer.status.unwrap_or(200), &answer.text);
        classified.compare_with_cap(answer.cap);
        let trial = Trial::of(&classified, answer.cap, answer.shortfall.is_some());
        if let Some((cap, choice)) = call.cap.as_ref().zip(memo.choice) {
            cap.review(choice, trial);
            if cap.take_asks_again() {
                return Ok(Reading::NeedsAnotherCap);
            }
        }
        let (class, words) = (classified.class, classified.words.clone());
        Ok(match classified.error_status {
            Some(status) if matches!(class, Class::Retry | Class::NoCredit | Class::BadKey) => {
                Reading::Failed(format!("it answered {status}: {words}"))
            }
            Some(status) => Reading::Final(Answer::Error(ProviderFailure {
                class,
                status,
                words,
                body: answer.text.clone(),
                broke_reply: false,
                may_retry: false,
                retry_after: None,
            })),
            None => {
                let entries =
                    self.record_answer(call, &answer, memo, &classified).await?.into_iter().collect();
                Reading::Final(Answer::Reply { body: Bytes::new(), entries, class, words })
            }
        })
    }

    /// Returns what the reply has added to the transcript.
    async fn record_answer(
        &self,
        call: &Call,
        answer: &BatchAnswer,
        memo: Memo,
        classified: &Classified<'_>,
    ) -> Result<Option<Entry>, Refusal> {
        let (Some(reply), Some(reply_to_event)) = (&classified.reply, &call.reply_to_event) else {
            return Ok(None);
        };
        let (class, prefix) = (classified.class, memo.prefix);
        let ran_out = answer.shortfall.is_some() && class == Class::Cut;
        call.client.note_reservation(answer.shortfall.clone().filter(|_| ran_out));
        if let Some(usage) = reply.usage.filter(|usage| usage.input > 0) {
            call.items.lock().learn_prefix(&prefix, usage.input);
        }
        let Some(mut entry) = reply_to_event(&Outcome { reply, class, ran_out, prefix }) else {
            return Ok(None);
        };
        // The prompt may have changed while the batch was out.
        entry.detail.setup = entry.detail.setup.take().and(Some(memo.setup));
        let mut new_items = NewItems::default();
        let event = call.items.lock().event_for(&entry, &mut new_items);
        self.store.record_batch_reply(call.client.run.run_id, answer.seq, &event, new_items.bodies()).await?;
        call.items.lock().mark_stored(&new_items);
        Ok(Some(entry))
    }
}
