//! A provider's whole response: what it said, why it stopped, and what it used.

use serde_json::Value;

use crate::json::{Fields, elements};
use crate::{Api, items};

/// Token counts. `input` includes what was read from the cache and written to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub input: u64,
    pub cache_read: u64,
    pub cache_write: u64,
    pub output: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    Finished,
    OutputCap,
    ContextFull,
}

#[derive(Debug)]
pub struct Reply<'a> {
    pub fields: Fields<'a>,
    /// What the model said: consecutive slices of the response. For Anthropic they are content blocks.
    pub output: Vec<&'a str>,
    pub stop: Stop,
    pub usage: Option<Usage>,
    api: Api,
}

impl<'a> Reply<'a> {
    /// `None` if the text is not a response of this API.
    pub fn parse(api: Api, text: &'a str) -> Option<Reply<'a>> {
        let fields = Fields::parse(text).ok()?;
        let (output, reason): (_, Option<String>) = match api {
            Api::Responses => {
                let details =
                    fields.get("incomplete_details").and_then(|details| Fields::parse(details).ok());
                (elements(fields.get("output")?)?, details.and_then(|details| details.read("reason")))
            }
            Api::Chat => {
                let choice = Fields::parse(elements(fields.get("choices")?)?.first()?).ok()?;
                (vec![choice.get("message")?], choice.read("finish_reason"))
            }
            Api::Messages => (elements(fields.get("content")?)?, fields.read("stop_reason")),
        };
        let stop = match reason.as_deref() {
            Some("max_output_tokens" | "length" | "max_tokens") => Stop::OutputCap,
            Some("model_context_window_exceeded") => Stop::ContextFull,
            _ => Stop::Finished,
        };
        let usage = fields.read("usage").and_then(|usage| read_usage(api, &usage));
        Some(Reply { fields, output, stop, usage, api })
    }

    /// The output as items of a conversation.
    pub fn items(&self) -> Vec<String> {
        match self.api {
            Api::Messages => vec![items::with_blocks("assistant", &self.output)],
            _ => self.output.iter().map(|&item| item.to_owned()).collect(),
        }
    }
}

fn read_usage(api: Api, usage: &Value) -> Option<Usage> {
    // A count past this is nonsense, and would overflow the sums.
    let count = |value: &Value| value.as_u64().filter(|&count| count < 1 << 32);
    let or_zero = |value: &Value| count(value).unwrap_or(0);
    let (input, output, details) = match api {
        Api::Responses => ("input_tokens", "output_tokens", "input_tokens_details"),
        Api::Chat => ("prompt_tokens", "completion_tokens", "prompt_tokens_details"),
        Api::Messages => ("input_tokens", "output_tokens", ""),
    };
    let (input, output) = (count(&usage[input])?, count(&usage[output])?);
    if api == Api::Messages {
        let cache_read = or_zero(&usage["cache_read_input_tokens"]);
        let cache_write = or_zero(&usage["cache_creation_input_tokens"]);
        return Some(Usage { input: input + cache_read + cache_write, cache_read, cache_write, output });
    }
    let cache_read = or_zero(&usage[details]["cached_tokens"]).min(input);
    let cache_write = or_zero(&usage[details]["cache_write_tokens"]).min(input - cache_read);
    Some(Usage { input, cache_read, cache_write, output })
}
