//! Polling a batch, settling its results, and deleting what is left of it at the provider.

use std::time::Duration;

use store::batch_apis::{CallOutcome, CallResult, EndedCall, Stage};
use store::ledger::Settlement;
use telemetry::{ModelCall, Observation, observe};
use wire::Api;
use wire::classify::classify;

use super::carrying::{Carrier, Next, PAGE, StepError};
use super::formats::{Fate, Item, Progress, RemoteBatch};
use super::remote::{Fault, FaultKind};
use crate::observed::usage_of;
use crate::settlement::{charge, discount, raw_response};

const PAGE_BYTES: usize = 4 << 20;

impl Carrier {
    pub async fn poll(&mut self) -> Result<Next, StepError> {
        match self.try_polling().await {
            Err(StepError::Provider(fault))
                if matches!(self.batch.stage, Stage::Running | Stage::Cancelling) =>
            {
                self.wait_or_give_up(fault).await
            }
            next => next,
        }
    }

    /// A provider that is down still has the results. One that denies having them may be seeing another key.
    pub async fn wait_or_give_up(&mut self, fault: Fault) -> Result<Next, StepError> {
        let is_gone = matches!(fault.kind, FaultKind::NotFound | FaultKind::Rejected);
        if is_gone && (self.batch.is_overdue || self.batch.is_inherited) {
            return self.give_up(&format!("its results are gone: {fault}")).await;
        }
        Err(fault.into())
    }

    /// For a batch that may have run, and whose results will never be read.
    pub async fn give_up(&mut self, problem: &str) -> Result<Next, StepError> {
        self.end_all(Some(CallOutcome::Lost), problem, true).await?;
        self.advance(Stage::Cleaning, None).await?;
        Ok(Next::Now)
    }

    async fn try_polling(&mut self) -> Result<Next, StepError> {
        let id = self.batch.remote_id.clone().unwrap_or_default();
        let remote = self.remote.get(&id).await?;
        match &remote.progress {
            Progress::Running if self.batch.should_cancel => {
                match self.remote.cancel(&id).await {
                    // It has just ended, or an earlier cancel has reached it.
                    Err(fault) if fault.kind != FaultKind::Rejected => {
                        return Err(Fault { kind: FaultKind::Transient, ..fault }.into());
                    }
                    _ => self.advance(Stage::Cancelling, None).await?,
                }
                Ok(Next::Now)
            }
            Progress::Running => Ok(Next::Poll),
            Progress::Ended => self.collect(&remote).await,
            Progress::QueueFull(_) | Progress::BadCall(_) if self.batch.is_inherited => {
                self.end_all(None, "", false).await?;
                Ok(Next::Done)
            }
            Progress::BadCall(_) if self.batch.call_count > 1 => {
                self.batch.remote_id = None;
                self.advance(Stage::Preparing, None).await?;
                self.isolate_bad_call().await
            }
            Progress::Invalid(words) | Progress::BadCall(words) => {
                self.reject(&format!("the batch was turned down: {}", self.remote.provider.redact(words)))
                    .await
            }
            Progress::QueueFull(words) => self.make_room(self.remote.provider.redact(words)).await,
        }
    }

    /// The batch waits for our others. If there are none, it is too large for the account by itself.
    async fn make_room(&mut self, words: String) -> Result<Next, StepError> {
        self.batch.remote_id = None;
        self.advance(Stage::Preparing, None).await?;
        if self.batch.has_others_out {
            Ok(Next::Queue(words))
        } else if self.batch.is_overdue {
            self.reject(&format!("no batch was taken for provider_wait_seconds: {words}")).await
        } else if self.split_in_two().await? {
            Ok(Next::Now)
        } else {
            Err(Fault { kind: FaultKind::Transient, words }.into())
        }
    }

    async fn collect(&mut self, remote: &RemoteBatch) -> Result<Next, StepError> {
        let sources = if self.remote.api == Api::Messages {
            std::slice::from_ref(&remote.id)
        } else {
            &remote.result_files[..]
        };
        if sources.is_empty() && remote.succeeded > 0 {
            return Err(Fault {
                kind: FaultKind::NotFound,
                words: "the provider names no file of results".into(),
            }
            .into());
        }
        for source in sources {
            let (mut lines, mut page, mut bytes) = (self.remote.results(source).await?, Vec::new(), 0);
            while let Some(line) = lines.next().await? {
                let item = Item::read(self.remote.api, &line).filter(|item| item.batch == self.batch.id);
                page.extend(item.map(|item| self.result_of(item)));
                bytes += line.len();
                if page.len() >= PAGE || bytes >= PAGE_BYTES {
                    self.settle(&std::mem::take(&mut page)).await?;
                    bytes = 0;
                }
            }
            self.settle(&page).await?;
        }
        self.end_all(self.outcome_if_not_run(), "it was missing from the results", false).await?;
        self.advance(Stage::Cleaning, None).await?;
        self.clean().await
    }

    /// Our own cancel costs a call that is still wanted no attempt.
    fn outcome_if_not_run(&self) -> Option<CallOutcome> {
        (self.batch.stage != Stage::Cancelling).then_some(CallOutcome::Lost)
    }

    fn result_of(&self, Item { call: id, fate, .. }: Item) -> CallResult {
        let not_run = |words: &str| CallResult {
            id,
            outcome: self.outcome_if_not_run(),
            problem: Some(self.remote.provider.redact(words)),
            settlement: None,
        };
        let (status, body) = match fate {
            Fate::Response(status, body) => (status, body),
            Fate::Cancelled => return not_run("it was cancelled at the provider"),
            Fate::NotRun(words) => return not_run(&words),
        };
        let classified = classify(self.remote.api, status, body);
        let response = match classified.error_status {
            Some(_) => raw_response(&self.remote.provider.redact(body)),
            None => raw_response(body),
        };
        let mut settlement =
            Settlement { id, status_code: Some(status), response: Some(response), ..Settlement::default() };
        charge(&mut settlement, &self.batch.model, classified.billed);
        discount(&mut settlement, &self.batch.model);
        CallResult { id, outcome: Some(CallOutcome::Answered), problem: None, settlement: Some(settlement) }
    }

    /// A call that has ended already is passed over, so reading the results twice charges nothing twice.
    pub async fn settle(&self, results: &[CallResult]) -> Result<(), StepError> {
        for page in results.chunks(PAGE) {
            let mut ended =
                self.gateway.store.settle_batch_calls(&self.batch, page).await?.ok_or(StepError::Changed)?;
            for settlement in page.iter().filter_map(|result| result.settlement.as_ref()) {
                if let Some(call) = ended.remove(&settlement.id) {
                    self.observe(settlement, call).await;
                }
            }
        }
        Ok(())
    }

    async fn observe(&self, settlement: &Settlement, call: EndedCall) {
        let (model, usage) = (&self.batch.model, usage_of(settlement));
        if let Some(usage) = usage {
            self.gateway.note_overrun(model, call.cap, usage).await;
        }
        observe(Observation::ModelCalled(ModelCall {
            run: call.run_id,
            provider: &model.provider,
            model: &model.name,
            upstream_model: &model.upstream_model,
            output_cap: call.cap,
            status_code: settlement.status_code,
            succeeded: settlement.status_code.is_some_and(|status| status < 300),
            usage,
            cost_usd: settlement.input_usd.unwrap_or(call.input_usd).0
                + settlement.output_usd.unwrap_or(call.output_usd).0,
            took: Duration::from_secs_f64(self.batch.age_seconds.max(0.0)),
        }));
    }

    pub async fn clean(&mut self) -> Result<Next, StepError> {
        if self.batch.is_inherited {
            return Ok(Next::Done);
        }
        match self.delete_everything().await {
            Err(fault) if matches!(fault.kind, FaultKind::Transient | FaultKind::Unsure) => {
                return Err(fault.into());
            }
            Err(fault) if fault.kind != FaultKind::NotFound => {
                tracing::warn!(batch = %self.batch.id, "a batch's files could not be deleted: {fault}");
            }
            _ => {}
        }
        Ok(Next::Done)
    }

    async fn delete_everything(&mut self) -> Result<(), Fault> {
        let Some(id) = self.batch.remote_id.clone() else { return self.delete_input().await };
        if self.remote.api == Api::Messages {
            return self.remote.delete(&id).await;
        }
        if let Some(file) = &self.batch.file_id {
            self.remote.delete(file).await?;
        }
        for file in self.remote.get(&id).await?.result_files {
            self.remote.delete(&file).await?;
        }
        Ok(())
    }
}
