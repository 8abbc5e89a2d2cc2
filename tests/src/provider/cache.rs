//! Counts a prompt's tokens, and caches its prefixes as each provider does.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::{Value, json};

use super::call::list;
use super::{Api, Call, HIDDEN_TOOL_TOKENS, IMAGE_TOKENS, Usage};

/// Neither provider caches a shorter prefix.
const SHORTEST_CACHED: u64 = 1_024;

/// A prompt up to the end of one tool, system block, item or content block.
#[derive(Clone, Copy, Debug)]
struct Prefix {
    hash: u64,
    tokens: u64,
    /// The provider writes a cache entry here.
    cached: bool,
}

#[derive(Debug)]
pub struct Prompt {
    prefixes: Vec<Prefix>,
    /// For each of Anthropic's messages, the hash of all that comes before it.
    before_message: Vec<u64>,
    hasher: DefaultHasher,
}

impl Prompt {
    pub fn of(call: &Call) -> Self {
        let body = &call.body;
        let mut prompt =
            Self { prefixes: Vec::new(), before_message: Vec::new(), hasher: DefaultHasher::new() };
        (call.api, call.model(), body["prompt_cache_key"].as_str()).hash(&mut prompt.hasher);
        // OpenAI caches every prefix unasked; Anthropic only where `cache_control` says.
        let automatic = call.api != Api::Messages;
        for (index, tool) in list(&body["tools"]).iter().enumerate() {
            prompt.push(tool, if index == 0 && !automatic { HIDDEN_TOOL_TOKENS } else { 0 }, automatic);
        }
        if automatic {
            let texts = [&body["instructions"], &body["input"]].into_iter().filter(|text| text.is_string());
            texts.chain(call.items()).for_each(|item| prompt.push(item, 0, true));
            return prompt;
        }
        blocks(&body["system"]).iter().for_each(|block| prompt.push(block, 0, false));
        for message in call.items() {
            prompt.before_message.push(prompt.hasher.finish());
            message["role"].as_str().hash(&mut prompt.hasher);
            blocks(&message["content"]).iter().for_each(|block| prompt.push(block, 0, false));
        }
        if let Some(last) = prompt.prefixes.last_mut() {
            last.cached |= body["cache_control"].is_object();
        }
        prompt
    }

    /// About one for four bytes.
    pub fn tokens(&self) -> u64 {
        self.prefixes.last().map_or(0, |prefix| prefix.tokens)
    }

    /// The hash of all that comes before the message at `index`; past the last one, of the whole prompt.
    pub fn hash_before(&self, index: usize) -> u64 {
        self.before_message.get(index).copied().unwrap_or_else(|| self.hasher.finish())
    }

    fn push(&mut self, piece: &Value, hidden_tokens: u64, automatic: bool) {
        let mut piece = piece.clone();
        let marked = piece.as_object_mut().and_then(|o| o.shift_remove("cache_control")).is_some();
        // The text keeps its key order, so a client that reorders keys misses the cache.
        piece.to_string().hash(&mut self.hasher);
        let images = take_images(&mut piece);
        let tokens = (piece.to_string().len() as u64).div_ceil(4) + images * IMAGE_TOKENS + hidden_tokens;
        let (hash, tokens) = (self.hasher.finish(), self.tokens() + tokens);
        self.prefixes.push(Prefix { hash, tokens, cached: automatic || marked });
    }

    fn entries(&self) -> impl Iterator<Item = &Prefix> {
        self.prefixes.iter().filter(|prefix| prefix.cached && prefix.tokens >= SHORTEST_CACHED)
    }
}

#[derive(Debug, Default)]
pub struct Cache(HashSet<u64>);

impl Cache {
    /// The input side of the prompt's usage.
    pub fn look_up(&self, prompt: &Prompt) -> Usage {
        let cacheable = prompt.entries().last().map_or(0, |prefix| prefix.tokens);
        let hits = prompt.prefixes.iter().filter(|p| p.tokens <= cacheable && self.0.contains(&p.hash));
        let cache_read = hits.map(|prefix| prefix.tokens).max().unwrap_or(0);
        Usage { input: prompt.tokens(), cache_read, cache_write: cacheable - cache_read, output: 0 }
    }

    pub fn write(&mut self, prompt: &Prompt) {
        self.0.extend(prompt.entries().map(|prefix| prefix.hash));
    }
}

/// Anthropic reads a string as one text block.
fn blocks(content: &Value) -> Vec<Value> {
    match content.as_str() {
        Some(text) => vec![json!({"type": "text", "text": text})],
        None => list(content).to_vec(),
    }
}

/// Removes the images, which are billed by the picture and not by the byte, and counts them.
fn take_images(value: &mut Value) -> u64 {
    if matches!(value["type"].as_str(), Some("image" | "input_image" | "image_url")) {
        *value = Value::Null;
        return 1;
    }
    match value {
        Value::Array(items) => items.iter_mut().map(take_images).sum(),
        Value::Object(fields) => fields.values_mut().map(take_images).sum(),
        _ => 0,
    }
}
