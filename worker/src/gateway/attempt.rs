//! Sending a reserved call once, and settling whatever came of it.

use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use pg_agents_runtime::transcript::Entry;
use pg_agents_wire::Api;
use pg_agents_wire::errors::ProviderError;
use pg_agents_wire::json::{Fields, quote};
use pg_agents_wire::reply::{Reply, Stop};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep, sleep_until};

use super::Gateway;
use super::bidding::Reservation;
use super::call::{Answer, Call, Outcome, Outlet};
use super::ledger::{NewEvent, Settlement};
use super::model::Usd;
use super::refusal::RefusalKind;
use super::request::Request;
use super::store::Hash;
use super::upstream::{Exchange, Received};
use crate::locking::lock;

/// How long an answer is still waited for once its run is over, to learn what it really cost.
const GRACE: Duration = Duration::from_secs(2);

impl Gateway {
    /// Returns the answer, unless that has been given already.
    pub(super) async fn attempt(
        &self,
        call: &Call,
        request: &Request<'_>,
        reservation: &Reservation<'_>,
        place: OwnedSemaphorePermit,
        outlet: &mut Outlet,
    ) -> Option<Answer> {
        let Reservation { id, cap, plan, provider, .. } = reservation;
        let exchange = Exchange { provider, api: call.api, passes_usage: request.wants_usage };
        let post = provider.post(call.api, &call.headers, request.body(plan, *cap, &self.spare));
        let (mut received, began, served) = (Received::default(), Instant::now(), call.client.clock.served());
        let pass_on = request.is_streamed.then_some(|event| outlet.pass_on(event));
        let ended = tokio::select! {
            ended = exchange.run(post, &mut received, pass_on) => ended,
            () = call.client.stop.cancelled().then(|()| sleep(GRACE)) => Err(call.dropped()),
        };
        drop((place, served));

        let (was_streamed, refused_with) =
            (received.assembly.is_some(), received.status.filter(|status| *status >= 300));
        let text = received.take_text();
        let text = if refused_with.is_some() { provider.without_key(&text) } else { text };
        let reply = Reply::parse(call.api, &text).filter(|_| refused_with.is_none());
        let latency_ms = began.elapsed().as_millis().try_into().ok();
        let mut settlement =
            Settlement { id: *id, status_code: received.status, latency_ms, ..Settlement::default() };
        if received.is_unsent || refused_with.is_some() {
            (settlement.input_usd, settlement.output_usd) = (Some(Usd::default()), Some(Usd::default()));
        }
        let mut entries = Vec::new();
        match &reply {
            Some(reply) => {
                let is_whole = ended.is_ok() && reply.fields.get("error").is_none();
                entries = call.account_for(request, reservation, reply, is_whole, &mut settlement);
            }
            None if text.is_empty() => {}
            None => settlement.response = Some(stored_as_it_is(&text)),
        }
        let mut answer = Some(match (refused_with, ended) {
            (Some(status), _) => provider_error(&exchange, status, &text, &received),
            (None, Err(refusal)) => Answer::Refused(refusal),
            (None, Ok(())) if was_streamed || reply.is_some() => {
                let body = received.body.freeze();
                if was_streamed {
                    // There may have been only the last event, and the answer must still be a stream.
                    outlet.pass_on(Bytes::new());
                }
                Answer::Reply { body, entries }
            }
            // Some routers send their errors under a 200.
            (None, Ok(())) if ProviderError::parse(&text).is_some() => {
                provider_error(&exchange, 502, &text, &received)
            }
            (None, Ok(())) => {
                Answer::Refused(exchange.failed(RefusalKind::BadUpstream, "sent something that is no reply"))
            }
        });
        call.observe(reservation, &settlement, answer.as_ref());

        // The built-in loop's step is durable only once it is settled. A program needs only the reply.
        if call.witness.is_none()
            && let Some(group) = self.ledger.next_group()
            && let Some(reply) = answer.take_if(|answer| matches!(answer, Answer::Reply { .. }))
        {
            outlet.finish(call.api, reply);
            sleep_until(group).await;
        }
        if let Err(error) = self.ledger.settle(call.client.pass.account_ids[0], &settlement).await {
            return Some(Answer::Refused(
                RefusalKind::Unavailable.because(format!("the call was not recorded: {error}")),
            ));
        }
        lock(&call.store).mark_stored(&settlement.items);
        answer
    }
}

impl Call {
    /// Fills in a settlement from a reply, and returns what that adds to the transcript.
    fn account_for(
        &self,
        request: &Request,
        reservation: &Reservation,
        reply: &Reply,
        is_whole: bool,
        settlement: &mut Settlement,
    ) -> Vec<Entry> {
        let Reservation { shortfall, plan, model, .. } = reservation;
        let ran_out = shortfall.is_some() && reply.stop == Stop::OutputCap;
        if ran_out {
            self.client.note_bid(shortfall.clone());
        }
        let prefix = plan.prefix.hex();
        let mut store = lock(&self.store);
        // Some servers count as they go, so a stream that broke may have an early count.
        if let Some(usage) = reply.usage.filter(|_| is_whole) {
            let (input_usd, output_usd) = model.cost(usage);
            (settlement.input_usd, settlement.output_usd) = (Some(input_usd), Some(output_usd));
            (settlement.input_tokens, settlement.output_tokens) = (Some(usage.input), Some(usage.output));
            (settlement.cached_input_tokens, settlement.cache_write_tokens) =
                (Some(usage.cache_read), Some(usage.cache_write));
            store.learn_prefix(&prefix, usage.input);
        }
        let entries = match &self.witness {
            _ if !is_whole => Vec::new(),
            Some(witness) => witness(&Outcome { reply, ran_out, prefix }).into_iter().collect(),
            None if self.client.pass.keeps_transcript => lock(&self.client.history).entries(request, reply),
            None => Vec::new(),
        };
        for Entry { event_type, items, detail } in &entries {
            let ranges =
                store.ranges(items.iter().map(|item| (item.as_str(), Hash::of(item))), &mut settlement.items);
            settlement.events.push(NewEvent {
                event_type: *event_type,
                item_ranges: ranges.join(","),
                detail: detail.clone(),
            });
        }

        let mut outline = String::new();
        for (name, value) in &reply.fields.0 {
            outline.extend([if outline.is_empty() { "{" } else { "," }, &quote(name), ":"]);
            // Anthropic's blocks are stored inside a message, and not one by one.
            match around(value, &reply.output).filter(|_| self.api != Api::Messages) {
                Some((before, after)) => {
                    let hole = store
                        .hole(reply.output.iter().map(|&item| (item, Hash::of(item))), &mut settlement.items);
                    outline.extend([before, &hole, after]);
                }
                None if name == "usage" => outline.push_str(value),
                None => store.write_value(&mut outline, value, &mut settlement.items),
            }
        }
        settlement.response = Some(outline + "}");
        entries
    }
}

/// The text before and after `inner`, if those are slices of `outer`.
fn around<'a>(outer: &'a str, inner: &[&str]) -> Option<(&'a str, &'a str)> {
    let offset = |part: &str| part.as_ptr().addr().checked_sub(outer.as_ptr().addr());
    let (first, last) = (inner.first()?, inner.last()?);
    Some((outer.get(..offset(first)?)?, outer.get(offset(last)? + last.len()..)?))
}

/// A response that is no reply: an error, or the start of a page of HTML as a JSON string.
fn stored_as_it_is(text: &str) -> String {
    match Fields::parse(text) {
        Ok(_) => text.to_owned(),
        Err(_) => quote(&text[..text.floor_char_boundary(64 << 10)]),
    }
}

fn provider_error(exchange: &Exchange, status: u16, text: &str, received: &Received) -> Answer {
    let what = match status {
        // Its own words may quote part of the key.
        401 => {
            format!("does not take its key. Check {} where the worker runs.", exchange.provider.key_source)
        }
        300..=399 => "answered with a redirect, which is never followed. Check its base URL.".to_owned(),
        _ => {
            let is_hopeless = ProviderError::parse(text)
                .is_some_and(|error| error.is_out_of_credit() || error.is_overflow());
            let may_retry = match received.header("x-should-retry") {
                _ if is_hopeless => false,
                Some(advice) => advice == "true",
                None => matches!(status, 408 | 409 | 429 | 500..),
            };
            let body = exchange.error_body(status, text);
            return Answer::Error { status, body, may_retry, retry_after: received.retry_after() };
        }
    };
    Answer::Refused(exchange.failed(RefusalKind::Misconfigured, &what))
}
