//! A client's request: checked, bounded, and rewritten only where the budget needs it.

use std::borrow::Cow;

use bytes::Bytes;
use reqwest::header::HeaderMap;
use serde_json::{Value, json};
use store::model::Model;
use store::tickets::RunInfo;
use wire::Api;
use wire::coding_agents::CodingAgent;
use wire::dialect::Dialect;
use wire::json::{Fields, elements, enclosed_in, parse_unambiguous, quote};
use wire::screen::{Findings, tools_without_default_search};

use crate::caps::{CapRange, Choice, LEAST_CAP, LoopCap, cap_bounds_bill};
use crate::hash::Hash;
use crate::items::{ItemStore, NewItems};
use crate::media_plan::{Media, MediaPlan};
use crate::media_rules::MediaRules;
use crate::refusal::Refusal;
use crate::repeats::Body;

const MAX_ITEMS: usize = 100_000;
/// What a provider's template may add to any request, and what Anthropic adds for tools.
const HIDDEN_TOKENS: u64 = 256;
const HIDDEN_TOOL_TOKENS: u64 = 800;
/// More than the description of any tool that the provider defines and the client runs.
const CLIENT_TOOL_TOKENS: u64 = 3_000;
const ENCRYPTED_REASONING: &str = "reasoning.encrypted_content";
/// How the built-in loop's system prompt begins, where it is an item of the conversation.
const SYSTEM_ITEMS: [&str; 2] = [r#"{"role":"system""#, r#"{"role":"developer""#];
/// Stands for the cap in an outline, until the ledger has chosen it.
const CAP: char = '\u{2}';

pub struct Request<'a> {
    pub api: Api,
    pub model: String,
    pub is_streamed: bool,
    pub wants_usage: bool,
    /// For a request for embeddings, how many it asks for.
    pub embedded_inputs: Option<usize>,
    pub coding_agent: Option<CodingAgent>,
    pub fields: Fields<'a>,
    /// `None` where Responses' `input` is a string, which stays among the fields.
    pub items: Option<Vec<(&'a str, Hash)>>,
    /// Empty until `find_media` has looked.
    pub(crate) media: Media,
    cap: Option<(&'static str, u64)>,
    thinking_budget: u64,
    findings: Findings,
    tools_without_search: Option<String>,
}

/// A request as it will go to one model's provider.
pub struct Plan<'a> {
    pub(crate) fields: Vec<(&'a str, Cow<'a, str>)>,
    pub(crate) cap_field: Option<&'static str>,
    pub wanted_cap: u64,
    pub least_cap: u64,
    /// Set if the cap was chosen for the built-in loop.
    pub(crate) choice: Option<Choice>,
    /// No provider counts more input than this.
    pub input_tokens: u64,
    pub prefix: Hash,
    pub(crate) media: MediaPlan,
}

impl Plan<'_> {
    /// A batch has one tier, and no streams.
    pub(crate) fn fit_for_batch(&mut self) {
        self.fields.retain(|(name, _)| !["service_tier", "stream", "stream_options"].contains(name));
    }
}

/// Whether a request or a reply is of OpenAI's cheaper, slower tier.
pub(crate) fn is_flex(fields: &Fields) -> bool {
    fields.get("service_tier") == Some("\"flex\"")
}

pub fn unreadable(error: serde_json::Error) -> Refusal {
    Refusal::bad(format!("the body is not a JSON request: {error}"))
}

pub fn model_in(fields: &Fields) -> Result<String, Refusal> {
    fields.read("model").ok_or_else(|| Refusal::bad("model is missing. Use the value of $MODEL."))
}

pub fn refusal_of(names: &[String]) -> Refusal {
    let (verb, they, them) = if names.len() == 1 { ("is", "it", "it") } else { ("are", "they", "them") };
    Refusal::bad(format!(
        "{} {verb} refused: {they} may cost more than the budget can bound, or reach state kept at the provider. \
         Leave {them} out, or have an admin add {them} to this model's option \"allow\" with alter_model.",
        names.join(", ")
    ))
}

impl<'a> Request<'a> {
    pub fn parse(api: Api, body: &'a Body) -> Result<Request<'a>, Refusal> {
        // An error names its line and column in the whole.
        let mut fields = Fields::parse(&body.unread)
            .map_err(|error| unreadable(Fields::parse(body.whole).err().unwrap_or(error)))?;
        let model = model_in(&fields)?;
        let mut cap = None;
        for &name in api.cap_fields().iter().filter(|name| fields.get(name).is_some()) {
            let tokens = fields.read::<u64>(name).filter(|&tokens| tokens > 0);
            let tokens =
                tokens.ok_or_else(|| Refusal::bad(format!("{name} must be a whole number above 0")))?;
            cap = cap.or(Some((name, tokens.min(1 << 30))));
        }
        let conversation = fields.get(api.conversation()).unwrap_or_default();
        let items = match elements(conversation) {
            Some(unread) if body.known_items() + unread.len() <= MAX_ITEMS => Some(body.items(&unread)),
            None if api == Api::Responses && conversation.starts_with('"') => None,
            _ => {
                return Err(Refusal::bad(format!(
                    "{} must be a list of at most {MAX_ITEMS} items",
                    api.conversation()
                )));
            }
        };
        fields.0.retain(|(name, value)| {
            let is_ours = name == "model" || api.cap_fields().contains(&name.as_str());
            *value != "null" && !is_ours && (name != api.conversation() || items.is_none())
        });

        let mut findings = Findings::default();
        let (mut is_streamed, mut wants_usage, mut thinking_budget) = (false, false, 0);
        let tools_without_search = tools_without_default_search(&fields).filter(|_| api == Api::Responses);
        for (name, text) in &fields.0 {
            let text = tools_without_search.as_deref().filter(|_| name == "tools").unwrap_or(text);
            let value = parse_unambiguous(text).map_err(unreadable)?;
            findings.field(api, name, &value);
            match name.as_str() {
                "stream" => {
                    is_streamed =
                        value.as_bool().ok_or_else(|| Refusal::bad("stream must be true or false"))?
                }
                "stream_options" => wants_usage = value["include_usage"] == true,
                "thinking" => thinking_budget = value["budget_tokens"].as_u64().unwrap_or(0).min(1 << 29),
                _ => {}
            }
        }
        Ok(Request {
            api,
            model,
            is_streamed,
            wants_usage,
            embedded_inputs: None,
            coding_agent: CodingAgent::of(&fields),
            fields,
            items,
            media: Media::default(),
            cap,
            thinking_budget,
            findings,
            tools_without_search,
        })
    }

    /// A request for `inputs` embeddings, which has no conversation and no cap.
    pub(crate) fn for_embeddings(model: String, fields: Fields<'a>, inputs: usize) -> Request<'a> {
        Request {
            api: Api::Chat,
            model,
            is_streamed: false,
            wants_usage: false,
            embedded_inputs: Some(inputs),
            coding_agent: None,
            fields,
            items: None,
            media: Media::default(),
            cap: None,
            thinking_budget: 0,
            findings: Findings::default(),
            tools_without_search: None,
        }
    }

    /// Asks for a stream or for a whole reply, whatever the body says.
    pub fn set_streamed(&mut self, is_streamed: bool) {
        self.is_streamed = is_streamed;
        self.fields.0.retain(|(name, _)| name != "stream");
        self.fields.0.extend(is_streamed.then(|| ("stream".to_owned(), "true")));
    }

    pub(crate) fn has_cap(&self) -> bool {
        self.cap.is_some()
    }

    /// Whether a web search that the client offered unasked is left out.
    pub fn loses_search(&self, model: &Model) -> bool {
        self.tools_without_search.is_some() && !model.allows("web_search")
    }

    fn screened_fields(&self, model: &Model) -> impl Iterator<Item = (&str, &str)> {
        let tools = self.tools_without_search.as_deref().filter(|_| self.loses_search(model));
        self.fields
            .0
            .iter()
            .map(move |(name, value)| (name.as_str(), tools.filter(|_| name == "tools").unwrap_or(value)))
    }

    /// Checks that the run may call this model, and screens the headers that go with the request.
    pub fn admit(&mut self, run: &RunInfo, headers: &HeaderMap) -> Result<(), Refusal> {
        let models = run.models();
        if !models.contains(&self.model.as_str()) {
            let words =
                format!("this run may call only {models:?}. A definition's extra_models adds others.");
            return Err(Refusal::forbidden(words));
        }
        for betas in headers.get_all("anthropic-beta") {
            self.findings.betas(&String::from_utf8_lossy(betas.as_bytes()));
        }
        Ok(())
    }

    pub fn plan(
        &self,
        model: &Model,
        dialect: Dialect,
        loop_cap: Option<&LoopCap>,
        stored: &mut ItemStore,
    ) -> Result<Plan<'_>, Refusal> {
        if model.embeds || self.embedded_inputs.is_some() {
            return self.plan_embeddings(model);
        }
        let fields = self.forwarded_fields(model, dialect);
        let rules = MediaRules { model, dialect };
        let (media, image_tokens) = (self.media.plan(rules)?, rules.largest_image_tokens());
        let bound = |bytes: usize, found: &Findings| {
            (bytes as u64).saturating_sub(found.image_bytes)
                + found.images * image_tokens
                + found.client_tools * CLIENT_TOOL_TOKENS
        };
        // A token is at least a byte, and a request that begins with one that was counted has that count.
        // Codex's metadata is no part of the prompt, and differs in every request.
        let prompt =
            fields.iter().filter(|(name, _)| !name.starts_with("stream") && *name != "client_metadata");
        let mut prefix = prompt.clone().fold(Hash::of(self.api.path()), |hash, (name, value)| {
            hash.then(Hash::of(name)).then(Hash::of(value))
        });
        let mut tokens = bound(prompt.map(|(_, value)| value.len()).sum(), &self.findings);
        if self.api == Api::Messages && self.fields.get("tools").is_some() {
            tokens += HIDDEN_TOOL_TOKENS;
        }
        let mut findings = self.findings.clone();
        for &(item, hash) in self.items.iter().flatten() {
            let (bytes, found) = match media.bounds.get(&hash) {
                Some((of_files, read)) => {
                    // The same item costs less where one of its files is left out.
                    prefix = prefix.then(Hash::of(&of_files.to_string()));
                    tokens += of_files;
                    (read.stand_in.len(), &read.findings)
                }
                None => (item.len(), stored.screen(item, hash).map_err(unreadable)?),
            };
            findings.add(found);
            tokens += bound(bytes, found) + found.tool_references * findings.largest_deferred_tool;
            prefix = prefix.then(if self.api == Api::Messages { stored.hash_in_prefix(hash) } else { hash });
            tokens = stored.tokens_of(prefix).unwrap_or(tokens);
        }
        findings.special.retain(|name| !model.allows(name));
        if !findings.special.is_empty() {
            return Err(refusal_of(&findings.special));
        }

        let input_tokens = tokens + HIDDEN_TOKENS;
        let range = CapRange::of(model, dialect, input_tokens);
        let choice = loop_cap.filter(|_| self.cap.is_none()).map(|cap| cap.choose(range));
        // Codex has no setting for its cap, and gives up its task at a reply that is cut.
        let usual = if self.coding_agent == Some(CodingAgent::Codex) { range.roomy() } else { range.usual };
        let default_cap = choice.map_or(usual, |choice| choice.cap);
        let wanted_cap = self.cap.map_or(default_cap + self.thinking_budget, |(_, tokens)| tokens);
        let wanted_cap = wanted_cap.min(model.max_output_tokens.unwrap_or(u64::MAX));
        let cap_field = match self.cap {
            _ if self.api == Api::Chat
                && !dialect.needs_max_completion_tokens(&model.upstream_model)
                && !model.allows("max_completion_tokens") =>
            {
                "max_tokens"
            }
            Some((name, _)) => name,
            None => self.api.cap_fields()[0],
        };
        let least = choice.map_or(0, |choice| choice.least).max(LEAST_CAP);
        let least_cap = match cap_bounds_bill(model, dialect) {
            true => wanted_cap.min(self.thinking_budget + least),
            // A cap that the loop has raised may come down again, as far as what the model is known to bill.
            false if choice.is_some() => {
                let billed = model.largest_output_tokens.unwrap_or(0);
                wanted_cap.min(self.thinking_budget + least.max(range.usual).max(billed))
            }
            false => wanted_cap,
        };
        let cap_field = Some(cap_field);
        Ok(Plan { fields, cap_field, wanted_cap, least_cap, choice, input_tokens, prefix, media })
    }

    fn forwarded_fields(&self, model: &Model, dialect: Dialect) -> Vec<(&str, Cow<'_, str>)> {
        let mut fields = vec![("model", quote(&model.upstream_model).into())];
        fields.extend(self.screened_fields(model).map(|(name, value)| (name, Cow::from(value))));
        let mut set =
            |name: &'static str, value: Value| match fields.iter_mut().find(|(field, _)| *field == name) {
                Some((_, old)) => *old = value.to_string().into(),
                None => fields.push((name, value.to_string().into())),
            };
        let is_pinned = |name| !(model.allows(name) && self.fields.get(name).is_some());
        if self.api == Api::Responses && is_pinned("store") {
            set("store", json!(false));
            // pydantic-ai asks how its cache compares with the last response's, which was not stored.
            if let Some(mut options) = self.fields.read::<serde_json::Map<_, _>>("prompt_cache_options")
                && options.shift_remove("comparison_response_id").is_some()
            {
                set("prompt_cache_options", options.into());
            }
            // With nothing stored, reasoning can come back only in this form.
            let mut include: Vec<String> = self.fields.read("include").unwrap_or_default();
            include.retain(|name| name != ENCRYPTED_REASONING);
            include.push(ENCRYPTED_REASONING.into());
            set("include", json!(include));
        }
        if self.api != Api::Messages
            && dialect == Dialect::OpenAi
            && is_pinned("service_tier")
            && !is_flex(&self.fields)
        {
            set("service_tier", json!("default"));
        }
        if self.api == Api::Chat && self.is_streamed {
            let mut options: serde_json::Map<_, _> = self.fields.read("stream_options").unwrap_or_default();
            options.insert("include_usage".into(), true.into());
            set("stream_options", options.into());
        }
        fields.retain(|(name, _)| match *name {
            "include" => dialect.takes_include(),
            "stream_options" => dialect.takes_stream_options(),
            _ => true,
        });
        fields
    }

    /// What is sent. The conversation comes last, so that a request begins with the one before it.
    pub fn body(&self, plan: &Plan, cap: u64) -> Bytes {
        self.write(plan, &cap.to_string(), self.sent_items(&plan.media), String::push_str).into()
    }

    fn sent_items<'s>(&'s self, media: &'s MediaPlan) -> Option<impl Iterator<Item = &'s str> + Clone> {
        let items: &[(&str, Hash)] = self.items.as_deref()?;
        Some(items.iter().map(move |(item, hash)| media.expanded.get(hash).map_or(*item, String::as_str)))
    }

    /// What is sent to have its tokens counted, which takes no cap.
    pub fn to_count(&self, model: &Model, plan: &Plan) -> String {
        let mut text = format!("{{\"model\":{}", quote(&model.upstream_model));
        self.screened_fields(model).for_each(|(name, value)| text.extend([",", &quote(name), ":", value]));
        let Some(items) = self.sent_items(&plan.media) else { return text + "}" };
        text.extend([",\"", self.api.conversation(), "\":["]);
        enclosed_in(&text, items, "]}")
    }

    /// What is stored of it.
    pub fn outline(&self, plan: &Plan, stored: &mut ItemStore, new: &mut NewItems) -> String {
        if let Some(&(first, hash)) = self.items.iter().flatten().next()
            && SYSTEM_ITEMS.iter().any(|opening| first.starts_with(opening))
        {
            stored.share(hash);
        }
        let placeholder = self.items.as_ref().map(|items| stored.placeholder(items.iter().copied(), new));
        let placeholder = placeholder.as_deref().map(std::iter::once);
        self.write(plan, &CAP.to_string(), placeholder, |outline, value| {
            stored.write_prompt_value(outline, value, new)
        })
    }

    fn write<'i>(
        &self,
        plan: &Plan,
        cap: &str,
        items: Option<impl Iterator<Item = &'i str> + Clone>,
        mut value: impl FnMut(&mut String, &str),
    ) -> String {
        let mut text = String::with_capacity(256);
        text.push('{');
        for (name, field) in &plan.fields {
            text.extend([&quote(name), ":"]);
            value(&mut text, field);
            text.push(',');
        }
        match plan.cap_field {
            Some(name) => text.extend(["\"", name, "\":", cap]),
            None => _ = text.pop(),
        }
        let Some(items) = items else { return text + "}" };
        text.extend([",\"", self.api.conversation(), "\":["]);
        enclosed_in(&text, items, "]}")
    }
}
