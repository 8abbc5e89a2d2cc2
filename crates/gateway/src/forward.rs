//! One call from start to end, with its retries. It runs as a task of its own, so it is settled even if its client
//! disconnects.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use telemetry::{Observation, observe};
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio::time::{Instant, sleep};
use wire::classify::Class;
use wire::dialect::refuses_stream;

use crate::admission::Patience;
use crate::answer::{Answer, Responder};
use crate::attempt::Blame;
use crate::call::{Call, Output};
use crate::client::Client;
use crate::control::backoff;
use crate::gateway::Gateway;
use crate::items::ItemStore;
use crate::refusal::{Refusal, RefusalKind};
use crate::repeats::{Body, Previous};
use crate::request::Request;

/// A call that does not wait for its provider gets no retry if it is asked for a longer wait than this.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(600);

impl Gateway {
    /// `permit` counts against `--max-calls-per-run`, and is held until the call is answered.
    pub async fn call(self: &Arc<Self>, call: Call, permit: Option<OwnedSemaphorePermit>) -> Answer {
        self.call_for(Output::Reply, call, permit).await
    }

    /// The same for a request for embeddings, whose `api` is `Chat`.
    pub async fn embed(self: &Arc<Self>, call: Call) -> Answer {
        self.call_for(Output::Embeddings, call, None).await
    }

    pub(crate) async fn call_for(
        self: &Arc<Self>,
        output: Output,
        call: Call,
        permit: Option<OwnedSemaphorePermit>,
    ) -> Answer {
        let (answer, answered) = oneshot::channel();
        let (gateway, tracked) = (self.clone(), call.client.calls.token());
        let stop = call.client.stop.clone();
        self.calls.spawn(async move {
            let mut responder = Responder::new(answer, tracked, permit);
            let refusal = gateway.call_with_retries(output, &call, &mut responder).await.err();
            let gave_up = refusal
                .as_ref()
                .filter(|it| matches!(it.kind, RefusalKind::Paused | RefusalKind::NoProvider));
            *call.client.lost_provider.lock() = gave_up.map(Refusal::to_string);
            if let Some(refusal) = refusal {
                observe(Observation::CallRefused {
                    run: call.client.run.run_id,
                    code: refusal.kind.as_http().1,
                });
                responder.finish(call.api, Answer::Refused(refusal));
            }
        });
        match stop.run_until_cancelled(answered).await {
            Some(Ok(answer)) => answer,
            Some(Err(_)) => RefusalKind::Unavailable.because("the call was lost").into(),
            None => Refusal::stopping().into(),
        }
    }

    async fn call_with_retries(
        &self,
        output: Output,
        call: &Call,
        responder: &mut Responder,
    ) -> Result<(), Refusal> {
        let body = Body::new(call.api, &call.body, call.items.lock().previous.as_ref());
        let mut request = match output {
            Output::Reply => Request::parse(call.api, &body)?,
            Output::Embeddings => Request::parse_embeddings(body.whole)?,
        };
        let latest = Previous::of(call.api, &call.body, request.items.as_deref().unwrap_or_default());
        call.items.lock().previous = latest;
        request.admit(&call.client.run, &call.headers)?;
        if call.watcher.is_some() {
            request.set_streamed(true);
        }
        if call.reply_to_event.is_none() && call.items.lock().is_full() {
            let block = self.store.item_block().await?;
            *call.items.lock() = ItemStore::in_block(block);
        }
        self.find_media(&call.client.run, &mut request, &call.items, call.reply_to_event.is_some()).await?;

        let mut warming = self.wait_for_warm_cache(call, &request.model).await?;
        let (began, mut failures, mut retries) = (Instant::now(), 0, 0);
        loop {
            let (reservation, permit) = self.reserve(call, &request, began).await?;
            if request.loses_search(&reservation.model) {
                self.warn_of_lost_search(&call.client, &request.model).await;
            }
            let attempted = self.attempt(call, &request, &reservation, permit, responder).await;
            if let (Some(warming), None | Some((Answer::Reply { .. }, _))) = (warming.take(), &attempted) {
                warming.release_the_others();
            }
            let Some((answer, blame)) = attempted else { return Ok(()) };
            if call.cap.as_ref().is_some_and(|cap| cap.take_asks_again())
                && !matches!(answer, Answer::Refused(_))
            {
                continue;
            }
            if call.watcher.is_some()
                && request.is_streamed
                && matches!(&answer, Answer::Error(error) if error.class == Class::BadRequest && refuses_stream(&error.words))
            {
                drop(reservation);
                request.set_streamed(false);
                continue;
            }
            if blame == Blame::Tier
                && !responder.has_answered()
                && let Some(pause) = call.pause_for_flex(&reservation.provider.name, began.elapsed())?
            {
                call.queue_for(sleep(pause)).await?;
                continue;
            } else if matches!(answer, Answer::Reply { .. }) {
                call.client.full_tier.lock().take();
            }
            let (is_transient, retry_after) = match &answer {
                Answer::Error(error) => (error.may_retry, error.retry_after),
                Answer::Refused(refusal) => (refusal.kind.is_providers_fault(), None),
                _ => (false, None),
            };
            let (limiter, model) = (&reservation.provider.limiter, &reservation.model.name);
            let waits = blame == Blame::Provider && call.patience() != Patience::External;
            let may_retry = is_transient
                && blame != Blame::Request
                && retries < reservation.provider.max_retries
                && retry_after.is_none_or(|pause| pause <= MAX_RETRY_AFTER);
            if responder.has_answered() || !(waits || may_retry) {
                responder.finish(call.api, answer);
                return Ok(());
            }
            if let Some((deadline, refusal)) = call.deadline(limiter, model, began).filter(|_| waits)
                && deadline <= Instant::now()
            {
                return Err(refusal);
            }
            (failures, retries) = (failures + 1, retries + u32::from(!waits));
            // A model that takes only probes has its own schedule, which obeys `retry-after` too.
            if !limiter.pause(model).is_some_and(|pause| pause.is_certain) {
                let pause = retry_after.unwrap_or(Duration::from_secs_f64(backoff(failures)));
                call.queue_for(sleep(pause.min(MAX_RETRY_AFTER))).await?;
            }
        }
    }

    async fn warn_of_lost_search(&self, client: &Client, model: &str) {
        if client.was_warned_of_search.swap(true, Ordering::Relaxed) {
            return;
        }
        let text = format!(
            "The hosted tool web_search was left out of the calls to {model:?}, since a budget can't bound it. \
             An admin can add it to that model's option \"allow\" with alter_model."
        );
        if let Err(error) = self.store.warn_of_run(client.run.run_id, &text).await {
            client.was_warned_of_search.store(false, Ordering::Relaxed);
            tracing::warn!("could not record a warning: {error}");
        }
    }
}
