//! The model that a built-in loop is talking to, and all of the loop's setup that depends on it.

use runtime::host::ModelContext;
use runtime::link::credentials;
use serde_json::{Map, Value, json};
use store::model::Model;
use store::transcripts::Setup;
use wire::Api;

use super::loop_state::LoopModel;
use super::server_tools::ServerTool;
use super::state::Run;

/// What every model is shown.
pub struct Prompt<'a> {
    pub setup: &'a Setup,
    pub setup_hash: blake3::Hash,
    pub server_tools: &'a [ServerTool],
}

impl Run {
    /// Follows the definition's instructions.
    pub(super) fn credentials_note(&self) -> Option<String> {
        self.ticket.credentials.as_deref().filter(|held| !held.is_empty()).map(credentials::describe)
    }

    /// `first` is the agent's own model, which its `model_params` were written for.
    pub(super) fn set_up_model(
        &self,
        model: &Model,
        first: &Model,
        prompt: Prompt,
    ) -> (LoopModel, ModelContext) {
        let (ticket, Prompt { setup, setup_hash, server_tools }) = (&self.ticket, prompt);
        let dialect = self.services.gateway.providers.dialect_of(model);
        let structured_output = model.structured_output.unwrap_or(dialect.has_structured_output(model.api));
        let added: Vec<_> = server_tools.iter().map(|tool| &tool.spec).collect();
        let mut fingerprint = json!([
            model.upstream_model,
            model.tool_style,
            setup_hash.to_string(),
            added,
            ticket.output_schema
        ])
        .to_string();
        // The loop's own part of the prompt. The one for `submit` adds nothing, so that the replies which 0.1.0 stored
        // keep their reasoning. Structured output needs a schema, and no tool but the two that end a task.
        fingerprint += match ticket.output_schema {
            None => " text",
            Some(_) if structured_output && setup.tools.len() + added.len() == 2 => " structured",
            Some(_) => "",
        };
        fingerprint.extend(self.credentials_note());
        let fingerprint = blake3::hash(fingerprint.as_bytes()).to_hex()[..8].to_owned();
        // Agents with no tools have little but their beginning to cache, and are often spawned with no common parent.
        let cache_key = || match setup.tools.len() + added.len() {
            ..=2 => blake3::hash(format!("{} {fingerprint}", ticket.run.account_ids[0]).as_bytes()).to_hex()
                [..32]
                .to_owned(),
            _ => ticket.root_id.to_string(),
        };
        let context = ModelContext {
            name: model.name.clone(),
            is_fallback: model.name != first.name,
            api: model.api,
            dialect,
            tool_style: model.tool_style,
            structured_output,
            context_window: model.context_window,
            params: params_for(model.api, first.api, &setup.model_params),
            cache_key: dialect.takes_cache_key().then(cache_key),
            needs_cache_breakpoints: dialect.needs_cache_breakpoints(model.api, &model.upstream_model),
            setup: fingerprint.clone(),
        };
        let cap = self.services.caps.for_loop(ticket.run.account_ids[0], ticket.definition_ref, model);
        let (name, api, tool_style) = (model.name.clone(), model.api, model.tool_style);
        (LoopModel { name, api, tool_style, fingerprint, cap }, context)
    }
}

/// Another API would refuse the fields of the one that they were written for, so it gets only their cap.
fn params_for(api: Api, written_for: Api, params: &Map<String, Value>) -> Map<String, Value> {
    if api == written_for {
        return params.clone();
    }
    let cap = written_for.cap_fields().iter().find_map(|name| params.get(*name));
    cap.map(|cap| (api.cap_fields()[0].to_owned(), cap.clone())).into_iter().collect()
}
