//! A provider's whole response: what it said, and what it used.

use serde_json::Value;

use crate::json::{Fields, elements};
use crate::usage::Usage;
use crate::{Api, items};

#[derive(Debug)]
pub struct Reply<'a> {
    pub fields: Fields<'a>,
    /// What the model said: consecutive slices of the response. For Anthropic they are content blocks.
    pub output: Vec<&'a str>,
    pub usage: Option<Usage>,
    /// Chat's first choice.
    pub(crate) choice: Option<Fields<'a>>,
    pub(crate) api: Api,
}

impl<'a> Reply<'a> {
    /// `None` if the text is not a response of this API.
    pub fn parse(api: Api, text: &'a str) -> Option<Reply<'a>> {
        let fields = Fields::parse(text).ok()?;
        let (output, choice) = match api {
            Api::Responses => (elements(fields.get("output")?)?, None),
            Api::Chat => {
                let choice = Fields::parse(elements(fields.get("choices")?)?.first()?).ok()?;
                // A filter, or a cap that reasoning used up, may leave a reason and no message.
                choice.get("message").or(choice.get("finish_reason")).or(choice.get("error"))?;
                (choice.get("message").into_iter().collect(), Some(choice))
            }
            Api::Messages => (elements(fields.get("content")?)?, None),
        };
        let usage = fields.read("usage").and_then(|usage| Usage::read(api, &usage));
        Some(Reply { fields, output, usage, choice, api })
    }

    /// The output as items of a conversation.
    pub fn items(&self) -> Vec<String> {
        match self.api {
            Api::Messages => vec![items::with_blocks("assistant", &self.output)],
            Api::Chat if self.output.is_empty() => vec![items::text("assistant", "")],
            _ => self.output.iter().map(|&item| item.to_owned()).collect(),
        }
    }

    /// Whether the model had begun to write or to reason. Chat has a message even before that.
    pub fn has_output(&self) -> bool {
        let is_filled = |(name, value): (&String, &Value)| match value {
            Value::String(text) => name != "role" && !text.is_empty(),
            Value::Array(list) => !list.is_empty(),
            other => other.is_object(),
        };
        let has_content = |message: &&str| match serde_json::from_str(message) {
            Ok(Value::Object(message)) => message.iter().any(is_filled),
            _ => true,
        };
        self.output.iter().any(|item| self.api != Api::Chat || has_content(item))
    }
}
