//! Choosing the model for each step: the agent's own, or else the first of its `fallback_models` that is not paused
//! and has not refused the task.

use std::sync::Arc;
use std::time::Duration;

use runtime::host::{Ending, ModelCall, ModelOutcome, Stopped};
use store::model::Model;
use tokio::time::{Instant, sleep};

use super::loop_model::Prompt;
use super::loop_state::{LoopState, Skipped, stopped};
use super::model_calls::Asked;
use super::state::Run;

const PAUSE_POLL: Duration = Duration::from_millis(500);

impl Run {
    pub(super) async fn call_any_model(
        &self,
        state: &mut LoopState,
        call: ModelCall,
    ) -> Result<ModelOutcome, Stopped> {
        if self.ticket.run.fallback_models.is_empty() {
            return match self.ask_model(state, call).await? {
                Asked::Answered(outcome) => Ok(outcome),
                Asked::Paused => Err(self.end_loop(Ending::Asleep)),
                Asked::Declined(failure) => Ok(ModelOutcome::Failed(failure)),
            };
        }
        if state.skipped.task_id != state.task_id {
            state.skipped = Skipped { task_id: state.task_id, ..Skipped::default() };
        }
        let mut model = Box::pin(self.choose_model(state)).await?;
        if model.name == state.model.name {
            let name = model.name.clone();
            match Box::pin(self.ask_model(state, call)).await? {
                Asked::Paused => state.skipped.paused.push(name),
                Asked::Declined(failure) => state.skipped.refusals.push((name, failure)),
                Asked::Answered(outcome) => {
                    (state.skipped.paused, state.skipped.waiting_since) = (Vec::new(), None);
                    return Ok(outcome);
                }
            }
            model = Box::pin(self.choose_model(state)).await?;
        }
        let first = self.services.gateway.model(self.own_model_name()).await.map_err(stopped)?;
        let prompt =
            Prompt { setup: &state.setup, setup_hash: state.setup_hash, server_tools: &state.server_tools };
        let (loop_model, context) = self.set_up_model(&model, &first, prompt);
        state.model = loop_model;
        Ok(ModelOutcome::Switched(context))
    }

    /// Ends the loop if there is none.
    async fn choose_model(&self, state: &mut LoopState) -> Result<Arc<Model>, Stopped> {
        let (gateway, run, skipped) = (&self.services.gateway, &self.ticket.run, &mut state.skipped);
        // A model whose answer is waiting from a batch comes first, paused or not.
        let answered = state.batching.as_ref().and_then(|batching| batching.next_model(state.next_seq));
        let is_skipped = |name: &str| {
            skipped.paused.iter().chain(skipped.refusals.iter().map(|(name, _)| name)).any(|it| it == name)
        };
        if let Some(name) = answered.filter(|name| run.models().contains(name) && !is_skipped(name)) {
            return gateway.model(name).await.map_err(stopped);
        }
        loop {
            let mut may_come_back = false;
            for name in run.model.iter().chain(&run.fallback_models) {
                if skipped.refusals.iter().any(|(refuser, _)| refuser == name) {
                    continue;
                }
                // The ticket shows whether the agent's own model has changed, but not whether another has.
                let model = match *name == state.model.name || name == self.own_model_name() {
                    true => gateway.model(name).await,
                    false => gateway.fresh_model(name).await,
                };
                let model = model.map_err(stopped)?;
                if !skipped.paused.contains(name) && !gateway.is_paused(&model) {
                    return Ok(model);
                }
                may_come_back |= gateway.providers.get(&model.provider).is_ok();
            }
            let Some((_, refusal)) = skipped.refusals.first() else {
                return Err(self.end_loop(Ending::Asleep));
            };
            // A sleeping agent would be claimed at once for the model that refused, so this one waits in its run.
            let waited = skipped.waiting_since.get_or_insert_with(Instant::now).elapsed();
            if !may_come_back || waited.as_secs() >= u64::from(run.provider_wait_seconds.unwrap_or(0)) {
                return Err(self.end_loop(Ending::Failed(refusal.clone())));
            } else if self.services.draining.is_cancelled() {
                return Err(self.end_loop(Ending::Moved));
            }
            let _queued = self.client.clock.queued();
            self.client
                .stop
                .run_until_cancelled(sleep(PAUSE_POLL))
                .await
                .ok_or_else(|| stopped("it was stopped"))?;
            skipped.paused.clear();
        }
    }
}
