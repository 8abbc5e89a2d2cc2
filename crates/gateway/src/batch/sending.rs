//! Getting a batch to its provider, once.

use store::batch_apis::{CallOutcome, CallResult, Stage, StoredRequest};
use uuid::Uuid;
use wire::Api;

use super::carrying::{Carrier, MAX_BYTES, Next, PAGE, StepError};
use super::formats::{Payload, blames_one_request};
use super::remote::{Fault, FaultKind, Found};
use crate::refusal::{Refusal, RefusalKind};

/// A provider may take this long to list a batch that it was making when its client went away.
const LISTING_SECONDS: f64 = 5.0;

impl Carrier {
    pub async fn send(&mut self) -> Result<Next, StepError> {
        let sent = self.try_sending().await;
        let (Err(StepError::Provider(fault)), Stage::Preparing) = (&sent, self.batch.stage) else {
            return sent;
        };
        let problem = match fault.kind {
            FaultKind::TooLarge if self.split_in_two().await? => return Ok(Next::Now),
            FaultKind::Rejected if self.batch.call_count > 1 && blames_one_request(&fault.words) => {
                return self.isolate_bad_call().await;
            }
            FaultKind::NotFound => format!(
                "{fault}. It seems to have no Batch API, so the call was not made. Leave batch_api out, or use another model."
            ),
            FaultKind::TooLarge | FaultKind::Rejected => format!("the batch was turned down: {fault}"),
            _ if self.batch.is_overdue => format!("no batch was taken for provider_wait_seconds: {fault}"),
            _ => return sent,
        };
        self.reject(&problem).await
    }

    /// The provider has turned the batch down for one call. Its halves are sent apart until that call is alone, so no
    /// other fails with it, or is shown an error that may quote it.
    pub async fn isolate_bad_call(&self) -> Result<Next, StepError> {
        self.split_in_two().await.map(|_| Next::Now)
    }

    /// Fails the calls of a batch that will never run.
    pub async fn reject(&mut self, problem: &str) -> Result<Next, StepError> {
        self.end_all(Some(CallOutcome::Rejected), problem, false).await?;
        self.advance(Stage::Cleaning, None).await?;
        Ok(Next::Now)
    }

    async fn try_sending(&mut self) -> Result<Next, StepError> {
        let payload_memory = self.payload_memory.clone();
        let mut memory = payload_memory.acquire_many(MAX_BYTES as u32).await.expect("it is never closed");
        let payload = self.build_payload().await?;
        drop(memory.split(MAX_BYTES.saturating_sub(payload.size())));
        let call_count = payload.calls.len();
        if call_count == 0 {
            self.advance(Stage::Cleaning, None).await?;
            return Ok(Next::Now);
        } else if !self.batch.is_first_step {
            self.delete_input().await?;
        }
        let mut body = payload.into_bytes();
        if self.remote.api != Api::Messages {
            let file = self.remote.upload(body).await?;
            body = self.remote.order_for(&file);
            self.batch.file_id = Some(file);
        }
        self.advance(Stage::Submitting, Some(call_count)).await?;
        self.batch.age_seconds = 0.0;
        match self.remote.create(body).await {
            Ok(id) => self.adopt(id).await,
            Err(fault @ Fault { kind: FaultKind::Unsure, .. }) => Err(fault.into()),
            Err(fault) => {
                self.advance(Stage::Preparing, None).await?;
                Err(fault.into())
            }
        }
    }

    /// Deletes what earlier attempts uploaded.
    pub async fn delete_input(&mut self) -> Result<(), Fault> {
        if let Some(file) = &self.batch.file_id {
            self.remote.delete(file).await?;
        }
        self.batch.file_id = None;
        self.remote.delete_uploads().await
    }

    async fn adopt(&mut self, remote_id: String) -> Result<Next, StepError> {
        self.batch.remote_id = Some(remote_id);
        self.advance(Stage::Running, None).await?;
        Ok(Next::Poll)
    }

    /// Takes back the calls that nobody wants any more, and moves those that don't fit to another batch.
    async fn build_payload(&self) -> Result<Payload, StepError> {
        let store = &self.gateway.store;
        let (wanted, unwanted): (Vec<_>, Vec<_>) =
            store.open_batch_calls(&self.batch).await?.into_iter().partition(|call| call.is_wanted);
        let take_back = |id| CallResult { id, outcome: None, problem: None, settlement: None };
        self.settle(&unwanted.iter().map(|call| take_back(call.id)).collect::<Vec<_>>()).await?;

        let ids: Vec<Uuid> = wanted.iter().map(|call| call.id).collect();
        let (mut payload, mut unread) = (Payload::new(self.remote.api, self.batch.id), &ids[..]);
        while !unread.is_empty() {
            let requests = store.batch_requests(&unread[..unread.len().min(PAGE)]).await?;
            let (read, rest) = unread.split_at(requests.len());
            for (&id, request) in read.iter().zip(requests) {
                let Some(request) = request else { continue };
                let Some(body) = self.with_attachments(id, request).await? else { continue };
                if payload.size() + body.len() > MAX_BYTES && !payload.calls.is_empty() {
                    return self.keep_only(&payload.calls).await.map(|()| payload);
                }
                payload.push(id, body.as_bytes());
            }
            unread = rest;
        }
        Ok(payload)
    }

    /// `None` if the call has been failed, since one of its attachments can't be sent any more.
    async fn with_attachments(&self, id: Uuid, request: StoredRequest) -> Result<Option<String>, StepError> {
        let (api, model) = (self.remote.api, &self.batch.model);
        match self.gateway.expand_attachments(api, request.agent_id, model, request.body).await {
            Ok(body) => Ok(Some(body)),
            Err(Refusal { kind: RefusalKind::Unavailable, message }) => {
                Err(Fault { kind: FaultKind::Transient, words: message }.into())
            }
            Err(Refusal { message, .. }) => {
                let outcome = Some(CallOutcome::Rejected);
                self.settle(&[CallResult { id, outcome, problem: Some(message), settlement: None }]).await?;
                Ok(None)
            }
        }
    }

    async fn keep_only(&self, calls: &[Uuid]) -> Result<(), StepError> {
        self.gateway.store.split_batch(&self.batch, calls).await?.then_some(()).ok_or(StepError::Changed)
    }

    /// False if the batch has only one call.
    pub async fn split_in_two(&self) -> Result<bool, StepError> {
        let calls = self.gateway.store.open_batch_calls(&self.batch).await?;
        let half: Vec<_> = calls[..calls.len() / 2].iter().map(|call| call.id).collect();
        if !half.is_empty() {
            self.keep_only(&half).await?;
        }
        Ok(!half.is_empty())
    }

    /// The provider was asked to make the batch, and its answer was not stored. It is asked again only if its list
    /// shows that it made none.
    pub async fn find(&mut self) -> Result<Next, StepError> {
        let Some(search) = self.batch.search.take() else { return Err(StepError::Changed) };
        match self.remote.find(&self.batch, &search).await {
            Ok(Found::Batch(id)) => self.adopt(id).await,
            Ok(Found::Undecided) => Ok(Next::Poll),
            Ok(Found::Nothing) if self.batch.age_seconds < LISTING_SECONDS => {
                Err(Fault { kind: FaultKind::Unsure, words: "the provider has not listed the batch".into() }
                    .into())
            }
            // The original database may have collected and deleted it.
            Ok(Found::Nothing) if self.batch.is_inherited => self.give_up("the batch was not found").await,
            Ok(Found::Nothing) if self.batch.is_overdue => {
                self.reject("no batch was taken for provider_wait_seconds: the provider failed to make it")
                    .await
            }
            Ok(Found::Nothing) => {
                self.advance(Stage::Preparing, None).await?;
                Err(Fault { kind: FaultKind::Transient, words: "the provider did not make the batch".into() }
                    .into())
            }
            Err(fault) => self.wait_or_give_up(fault).await,
        }
    }
}
