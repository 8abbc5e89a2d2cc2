//! Sending a reserved call once, and settling whatever came of it.

use std::time::Duration;

use bytes::Bytes;
use store::ledger::Settlement;
use tokio::time::{Instant, sleep, sleep_until};
use uuid::Uuid;
use wire::classify::{Billed, Class, Classified, classify};
use wire::stream::Assembly;
use wire::{embeddings, rate_limits};

use crate::admission::Permit;
use crate::answer::{Answer, Responder};
use crate::call::Call;
use crate::caps::Trial;
use crate::gateway::Gateway;
use crate::items::NewItems;
use crate::refusal::{Refusal, RefusalKind};
use crate::request::{Request, is_flex};
use crate::reservation::Reservation;
use crate::settlement::{charge, discount, raw_response};
use crate::upstream::{Exchange, Received};
use crate::{control, flex};

/// A program may exit at its reply's last word, just before the usage comes. This keeps that reply in its transcript.
const GRACE: Duration = Duration::from_millis(250);

/// A call that fails this soon, with no output, at a provider that is known to be down, has generated nothing.
const QUICK_FAILURE: Duration = Duration::from_secs(1);

/// How often a call that has outlived its run checks that its usage is still wanted.
const RESERVATION_POLL: Duration = Duration::from_secs(5);

/// Whose fault it is if an attempt has failed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Blame {
    /// As far as is known, so the call waits for the provider.
    Provider,
    /// It has failed `max_retries` times more while other calls succeeded.
    Request,
    /// The call asked for `flex`, which has no capacity now.
    Tier,
    /// The provider took the call, or rejected it for what it is.
    Nobody,
}

impl Gateway {
    /// `erase_user` charges a call its reservation, so the rest of the reply would only keep an erased user's text alive.
    async fn until_settled_elsewhere(&self, reservation: Uuid) {
        loop {
            sleep(RESERVATION_POLL).await;
            if Box::pin(self.store.open_reservations())
                .await
                .is_ok_and(|open| !open.contains_key(&reservation))
            {
                return;
            }
        }
    }

    /// Returns the answer, unless that has been given already.
    pub(crate) async fn attempt(
        &self,
        call: &Call,
        request: &Request<'_>,
        reservation: &Reservation<'_>,
        permit: Permit,
        responder: &mut Responder,
    ) -> Option<(Answer, Blame)> {
        let Reservation { id, cap, plan, provider, .. } = reservation;
        let exchange = Exchange { provider, api: call.api, passes_usage: request.wants_usage, cap: *cap };
        let embeds = request.embedded_inputs.is_some();
        let post = match request.body(plan, *cap) {
            body if embeds => provider.post_embeddings(body),
            body => provider.post(call.api, None, &call.headers, body),
        };
        let (mut received, began, served) = (Received::default(), Instant::now(), call.client.clock.served());
        let mut holds_run = responder.holds_run.take();
        let pass_on = request.is_streamed.then_some(|event: Bytes, reply: &Assembly| match &call.watcher {
            Some(watcher) => watcher.see(reply),
            None => responder.pass_on(event),
        });
        let given_up = async {
            call.client.stop.cancelled().await;
            sleep(GRACE).await;
            // The run ends now. Its reply is read to the end, since the real usage is far below the reservation.
            holds_run = None;
            if !reservation.is_free() {
                self.closing.run_until_cancelled(self.until_settled_elsewhere(*id)).await;
            }
        };
        let (ended, was_given_up) = tokio::select! {
            ended = exchange.run(post, &mut received, pass_on) => (ended, false),
            () = given_up => (Err(Refusal::stopping()), true),
        };
        responder.holds_run = holds_run;
        drop(served);

        let was_streamed = received.assembly.is_some() && call.watcher.is_none();
        let (status, mut text) = (received.status.unwrap_or(200), received.take_text());
        let mut classified = if embeds {
            text = embeddings::without_vectors(text);
            embeddings::classify(status, &text)
        } else {
            classify(call.api, status, &text)
        };
        if classified.error_status.is_some() {
            // An error may quote the request's headers.
            text = provider.redact(&text);
            received.body = provider.redact(&String::from_utf8_lossy(&received.body)).as_str().into();
            classified = classify(call.api, status, &text);
        }
        classified.compare_with_cap(*cap);
        // Ollama cuts a prompt down to its context with no error. A real one of that size leaves no room to reply.
        if let Billed::Usage(usage) = classified.billed
            && reservation.model.context_window == Some(usage.input)
        {
            (classified.class, classified.words) =
                (Class::Overflow, "the server cut its prompt short".into());
        }
        let broke = ended.err().filter(|_| status < 300);
        let is_tier_full = broke.is_none() && is_flex(&request.fields) && flex::is_full(&classified, &text);
        let outcome = match is_tier_full {
            true => control::Outcome::Inconclusive,
            false => exchange.outcome(&classified, broke.as_ref(), &received),
        };
        let blame = match (permit.report(&outcome, &rate_limits::read(|name| received.header(name))), outcome)
        {
            _ if is_tier_full => Blame::Tier,
            (true, _) => Blame::Request,
            (_, control::Outcome::Limited { .. } | control::Outcome::Failed(_)) => Blame::Provider,
            _ => Blame::Nobody,
        };
        let met_outage = blame == Blame::Provider
            && began.elapsed() < QUICK_FAILURE
            && provider.limiter.pause(&reservation.model.name).is_some();
        let billed = match broke {
            _ if met_outage && classified.billed == Billed::Unknown => Billed::Nothing,
            None => classified.billed,
            Some(_) if received.is_unsent => Billed::Nothing,
            // Some servers count as they go, so a stream that broke may have an early count.
            Some(_) => Billed::Unknown,
        };

        let latency_ms = began.elapsed().as_millis().try_into().ok();
        let mut settlement =
            Settlement { id: *id, status_code: received.status, latency_ms, ..Settlement::default() };
        charge(&mut settlement, &reservation.model, billed);
        // A request for `flex` may be served at the usual tier, and its reply says which it was.
        if classified.reply.as_ref().is_some_and(|reply| is_flex(&reply.fields)) {
            discount(&mut settlement, &reservation.model);
        }
        if let Billed::Usage(usage) = billed {
            self.note_overrun(&reservation.model, *cap, usage).await;
        }
        let is_reply = broke.is_none() && classified.error_status.is_none();
        let asks_again = broke.is_none() && call.review_cap(reservation, &classified);
        let (mut entries, mut new_items) = (Vec::new(), NewItems::default());
        match &classified.reply {
            Some(reply) if classified.error_status.is_none() => {
                settlement.is_late = responder.holds_run.is_none() && call.reply_to_event.is_some();
                let is_kept =
                    is_reply && !asks_again && (responder.holds_run.is_some() || settlement.is_late);
                let class = is_kept.then_some(classified.class);
                entries =
                    call.record_reply(request, reservation, reply, class, &mut settlement, &mut new_items);
                // The agent's next run may have taken those items' ids.
                if settlement.is_late {
                    settlement.response = Some(raw_response(&text));
                }
            }
            _ if text.is_empty() => {}
            _ => settlement.response = Some(raw_response(&text)),
        }
        if let Some(watcher) = &call.watcher {
            settlement.is_drafted = true;
            if entries.is_empty() {
                watcher.discard();
            }
        }
        let mut answer = Some(match (broke, classified.error_status) {
            (Some(refusal), _) => Answer::Refused(refusal),
            (None, Some(status)) if !responder.has_begun_stream() => {
                exchange.error_answer(status, &classified, &text, &received)
            }
            // A stream that has begun ends with the provider's own last event, even if that is an error.
            (None, _) => {
                if was_streamed {
                    // There may have been only the last event, and the answer must still be a stream.
                    responder.pass_on(Bytes::new());
                }
                let (class, words) = (classified.class, classified.words);
                Answer::Reply { body: received.body.freeze(), entries, class, words }
            }
        });
        // A free call is hung up on whenever its run is stopped. Nothing has failed, and there is no cost to report.
        if !(was_given_up && reservation.is_free()) {
            call.observe(reservation, &settlement, is_reply);
        }

        // The built-in loop's step is durable only once it is settled. A program needs only the reply.
        if call.reply_to_event.is_none()
            && let Some(group) = self.ledger.next_group()
            && let Some(reply) = answer.take_if(|answer| matches!(answer, Answer::Reply { .. }))
        {
            if let Some(room) = self.ledger.room_for_answered(call.body.len() + text.len()) {
                responder.permit = Some(room);
            }
            responder.finish(call.api, reply);
            sleep_until(group).await;
        }
        if let Err(error) = self.ledger.settle(call.client.run.account_ids[0], &settlement, &new_items).await
        {
            let refusal = RefusalKind::Unavailable.because(format!("the call was not recorded: {error}"));
            return Some((Answer::Refused(refusal), Blame::Nobody));
        }
        let mut stored = call.items.lock();
        stored.mark_stored(&new_items);
        let question = request.items.as_ref().and_then(|items| items.last());
        stored.forget_unless_repeated(question.map(|&(_, hash)| hash).into_iter().chain(new_items.hashes()));
        answer.map(|answer| (answer, blame))
    }
}

impl Call {
    /// Returns whether the built-in loop's call is to be made again with another cap.
    fn review_cap(&self, reservation: &Reservation, answer: &Classified) -> bool {
        let trial = Trial::of(answer, reservation.cap, reservation.shortfall.is_some());
        self.cap.as_ref().zip(reservation.plan.choice).is_some_and(|(cap, choice)| cap.review(choice, trial))
    }
}
