//! Filling in a call's settlement: what it is charged, its response as it is stored, and the events that it adds.

use runtime::transcript::Entry;
use store::ledger::Settlement;
use store::model::{Model, Usd};
use wire::Api;
use wire::classify::{Billed, Class};
use wire::json::{Fields, quote};
use wire::reply::Reply;

use crate::call::{Call, Outcome};
use crate::hash::Hash;
use crate::items::NewItems;
use crate::request::Request;
use crate::reservation::Reservation;

/// An amount that stays `None` is charged as it was reserved.
pub(crate) fn charge(settlement: &mut Settlement, model: &Model, billed: Billed) {
    let nothing = Some(Usd::default());
    (settlement.input_usd, settlement.output_usd) = match billed {
        Billed::Nothing => (nothing, nothing),
        Billed::Input => (None, nothing),
        Billed::Unknown => (None, None),
        // Every request has some input, so this server did not count it.
        Billed::Usage(usage) if usage.input == 0 => {
            settlement.output_tokens = Some(usage.output);
            (None, Some(model.cost(usage).1))
        }
        Billed::Usage(usage) => {
            (settlement.input_tokens, settlement.output_tokens) = (Some(usage.input), Some(usage.output));
            (settlement.cached_input_tokens, settlement.cache_write_tokens) =
                (Some(usage.cache_read), Some(usage.cache_write));
            let (input_usd, output_usd) = model.cost(usage);
            (Some(input_usd), Some(output_usd))
        }
    };
}

/// Lowers what `charge` has set to the prices of a batch.
pub(crate) fn discount(settlement: &mut Settlement, model: &Model) {
    for usd in [&mut settlement.input_usd, &mut settlement.output_usd] {
        *usd = usd.map(|usd| model.discounted(usd));
    }
}

impl Call {
    /// Puts a reply in its settlement, and returns what it adds to the transcript. One with no `class` adds nothing.
    pub(crate) fn record_reply(
        &self,
        request: &Request,
        reservation: &Reservation,
        reply: &Reply,
        class: Option<Class>,
        settlement: &mut Settlement,
        new_items: &mut NewItems,
    ) -> Vec<Entry> {
        let Reservation { shortfall, plan, .. } = reservation;
        let ran_out = shortfall.is_some() && class == Some(Class::Cut);
        if ran_out {
            self.client.note_reservation(shortfall.clone());
        }
        let prefix = plan.prefix.hex();
        let mut stored = self.items.lock();
        if let Some(tokens) = settlement.input_tokens {
            stored.learn_prefix(&prefix, tokens);
        }
        let entries = match (&self.reply_to_event, class) {
            (Some(reply_to_event), Some(class)) => {
                reply_to_event(&Outcome { reply, class, ran_out, prefix }).into_iter().collect()
            }
            (None, Some(_)) if self.client.run.keeps_transcript => {
                self.client.transcript.lock().entries(request, reply)
            }
            _ => Vec::new(),
        };
        settlement.events.extend(entries.iter().map(|entry| stored.event_for(entry, new_items)));

        let mut outline = String::new();
        for (name, value) in &reply.fields.0 {
            outline.extend([if outline.is_empty() { "{" } else { "," }, &quote(name), ":"]);
            // Anthropic's blocks are stored inside a message, and not one by one.
            match around(value, &reply.output).filter(|_| self.api != Api::Messages) {
                Some((before, after)) => {
                    let placeholder = stored
                        .placeholder(reply.output.iter().map(|&item| (item, Hash::of(item))), new_items);
                    outline.extend([before, &placeholder, after]);
                }
                None if name == "usage" => outline.push_str(value),
                None => stored.write_value(&mut outline, value, new_items),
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
pub(crate) fn raw_response(text: &str) -> String {
    match Fields::parse(text) {
        Ok(_) => text.to_owned(),
        Err(_) => quote(&text[..text.floor_char_boundary(64 << 10)]),
    }
}
