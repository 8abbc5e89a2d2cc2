//! What an agent on an embedding model does in place of the built-in loop: one vector for each task, or the vectors of a
//! group of a trigger's rows.

use gateway::{Answer, Call, ProviderFailure, RefusalKind};
use runtime::host::{Ending, ErrorCode, Failure, Host, InboxState, Stopped};
use serde_json::json;
use store::embeddings::{EmbeddingTask, Text};
use store::tickets::RunKind;
use store::triggers::Trigger;
use wire::Api;
use wire::classify::Class;
use wire::json::storable_text;

use super::loop_state::{ENDED, stopped};
use super::state::Run;
use super::vectors::{is_finite, read_vectors};

/// If this many texts are rejected one by one before any is taken, the fault is taken to be the request's.
const REJECTIONS_OF_A_BAD_REQUEST: usize = 3;
const NOT_FINITE: &str = "the model's vector for this text holds something that is not a finite number. Change the text, or the model.";

/// Why a request brought no vectors.
enum EmbedError {
    /// One of its texts may be the cause.
    Rejected(Failure),
    /// A smaller request may fit.
    OverBudget(Failure),
    Ends(Ending),
}

fn failed(code: ErrorCode, message: String) -> Ending {
    Ending::Failed(Failure::new(code, message))
}

fn embed_error(error: ProviderFailure) -> EmbedError {
    let words = storable_text(error.words.as_bytes());
    let answered = format!("the provider answered {}: {words}", error.status);
    match (error.class, error.status) {
        (Class::Overflow, _) => {
            let message =
                format!("the text is too long for the model ({words}). Split it into shorter ones.");
            EmbedError::Rejected(Failure::new(ErrorCode::ContextOverflow, message))
        }
        (Class::Refused, _) => EmbedError::Rejected(Failure::new(ErrorCode::Refused, answered)),
        (Class::BadRequest, 400 | 422 | 500) => {
            EmbedError::Rejected(Failure::new(ErrorCode::ModelError, answered))
        }
        _ => EmbedError::Ends(failed(ErrorCode::ModelError, answered)),
    }
}

impl Run {
    pub(super) async fn embeds(&self) -> bool {
        self.ticket.kind != RunKind::Program
            && !self.ticket.is_tool_task
            && self.model().await.is_ok_and(|model| model.embeds)
    }

    pub(super) async fn embed(&self) -> Result<(), Stopped> {
        let ending = match &self.ticket.trigger {
            Some(trigger) => self.embed_rows(trigger).await?,
            None => self.embed_tasks().await?,
        };
        self.end(ending).await
    }

    async fn embedding_task(&self) -> Result<EmbeddingTask, Stopped> {
        let task = self.store().embedding_task(self.id()).await;
        task.map_err(self.fail_as(ErrorCode::StartFailed))?.ok_or_else(|| stopped(ENDED))
    }

    async fn embed_tasks(&self) -> Result<Ending, Stopped> {
        self.open().await?;
        loop {
            if let InboxState::End(ending) = self.take_inbox().await?.state {
                return Ok(ending);
            }
            let task = self.embedding_task().await?;
            if task.has_attachments {
                let message = "an embedding model takes no images or PDFs. Give it text alone.";
                return Ok(failed(ErrorCode::ModelError, message.into()));
            } else if task.texts.is_empty() {
                return Ok(failed(ErrorCode::NoResult, "there is no text to embed. Give it some.".into()));
            }
            let vector = match self.request_vectors(&task, &task.texts).await? {
                Ok(mut vectors) => vectors.swap_remove(0),
                Err(EmbedError::Rejected(why) | EmbedError::OverBudget(why)) => {
                    return Ok(Ending::Failed(why));
                }
                Err(EmbedError::Ends(ending)) => return Ok(ending),
            };
            if let Some(ending) = self.check_length(&task, vector.len()) {
                return Ok(ending);
            } else if !is_finite(&vector) {
                return Ok(failed(ErrorCode::ModelError, NOT_FINITE.into()));
            } else if let Some(failure) = self.offer_result(json!({"embedding": vector})).await? {
                return Ok(Ending::Failed(failure));
            }
        }
    }

    /// Whatever has been paid for is written, however the run ends.
    async fn embed_rows(&self, trigger: &Trigger) -> Result<Ending, Stopped> {
        let (task, mut length) = (self.embedding_task().await?, None);
        let ending = self.collect_vectors(&task, &mut length).await?;
        self.client.expect_no_call();
        let _queued = self.client.clock.queued();
        let write = || self.store().write_vectors(trigger, self.id(), length, matches!(ending, Ending::Done));
        loop {
            return match self.retry_callback(write).await {
                Ok(true) => Ok(ending),
                Ok(false) => Err(stopped(ENDED)),
                Err(error) if error.is_lock_timeout() => continue,
                Err(error) => {
                    Ok(failed(ErrorCode::CheckFailed, format!("the vectors were not written: {error}")))
                }
            };
        }
    }

    /// A request that is rejected, or that the budget can't pay for, is halved until one text is the cause.
    async fn collect_vectors(
        &self,
        task: &EmbeddingTask,
        length: &mut Option<usize>,
    ) -> Result<Ending, Stopped> {
        let (first, rest) = task.texts.split_at(task.texts.len().min(task.probes.into()));
        let (mut requests, mut rejections) = (vec![rest, first], 0);
        while let Some(texts) = requests.pop() {
            // A probe that was rejected has shown nothing.
            if task.probes && length.is_none() && texts.len() > 1 {
                requests.extend([&texts[1..], &texts[..1]]);
                continue;
            } else if texts.is_empty() {
                continue;
            }
            match self.request_vectors(task, texts).await? {
                Ok(vectors) => {
                    *length = Some(vectors[0].len());
                    if let Some(ending) = self.check_length(task, vectors[0].len()) {
                        return Ok(ending);
                    }
                    let rows = texts.iter().zip(&vectors).flat_map(|(text, vector)| {
                        text.row_ids.iter().map(move |id| (*id, vector.as_slice()))
                    });
                    let (good, bad): (Vec<_>, Vec<_>) = rows.partition(|(_, vector)| is_finite(vector));
                    let (good_ids, good_vectors): (Vec<_>, Vec<_>) = good.into_iter().unzip();
                    let bad_ids: Vec<_> = bad.into_iter().map(|(id, _)| id).collect();
                    self.hold_vectors(&good_ids, Ok(&good_vectors.concat())).await?;
                    self.hold_vectors(&bad_ids, Err(NOT_FINITE)).await?;
                }
                Err(EmbedError::Rejected(_) | EmbedError::OverBudget(_)) if texts.len() > 1 => {
                    let (shorter, longer) = texts.split_at(texts.len() / 2);
                    requests.extend([longer, shorter]);
                }
                Err(EmbedError::Rejected(failure)) => {
                    rejections += usize::from(failure.code == ErrorCode::ModelError && length.is_none());
                    if rejections == REJECTIONS_OF_A_BAD_REQUEST {
                        return Ok(Ending::Failed(failure));
                    }
                    self.hold_vectors(&texts[0].row_ids, Err(&failure.message)).await?;
                }
                Err(EmbedError::OverBudget(failure)) => return Ok(Ending::Failed(failure)),
                Err(EmbedError::Ends(ending)) => return Ok(ending),
            }
        }
        Ok(Ending::Done)
    }

    async fn hold_vectors(&self, row_ids: &[i64], vectors: Result<&[f32], &str>) -> Result<(), Stopped> {
        if row_ids.is_empty() {
            return Ok(());
        }
        self.store()
            .hold_vectors(self.id(), row_ids, vectors)
            .await
            .map_err(self.fail_as(ErrorCode::NoResult))
    }

    fn check_length(&self, task: &EmbeddingTask, length: usize) -> Option<Ending> {
        let needed = task.length.filter(|needed| *needed != length)?;
        let message = format!(
            "the vectors of {:?} have a length of {length}, and {needed} dimensions are needed. \
             Change the model, its \"dimensions\", or the column.",
            self.own_model_name()
        );
        Some(failed(ErrorCode::CheckFailed, message))
    }

    async fn request_vectors(
        &self,
        task: &EmbeddingTask,
        texts: &[Text],
    ) -> Result<Result<Vec<Vec<f32>>, EmbedError>, Stopped> {
        let mut body = task.params.clone().unwrap_or_default();
        body.entry("encoding_format").or_insert("base64".into());
        body.insert("model".into(), self.own_model_name().into());
        body.insert("input".into(), texts.iter().map(|it| it.text.as_str()).collect());
        let call = Call {
            client: self.client.clone(),
            items: self.client.items.clone(),
            api: Api::Chat,
            body: serde_json::Value::Object(body).to_string().into(),
            headers: Default::default(),
            // As the loop's calls do, it sleeps through a pause. It adds nothing to the transcript.
            reply_to_event: Some(Box::new(|_| None)),
            cap: None,
            shared_prefix: None,
            watcher: None,
            unwanted: self.services.draining.clone(),
        };
        let refusal = match self.services.gateway.embed(call).await {
            Answer::Reply { body, .. } => {
                return Ok(read_vectors(&body, texts.len()).map_err(|why| {
                    EmbedError::Ends(failed(
                        ErrorCode::ModelError,
                        format!("the provider's answer is no use: {why}"),
                    ))
                }));
            }
            Answer::Error(error) => return Ok(Err(embed_error(error))),
            Answer::Stream(_) => return Err(stopped("embeddings are not streamed")),
            Answer::Refused(refusal) => refusal,
        };
        Ok(Err(match refusal.kind {
            RefusalKind::BudgetExceeded => {
                EmbedError::OverBudget(Failure::new(ErrorCode::BudgetExceeded, refusal.message))
            }
            RefusalKind::Paused | RefusalKind::NoProvider | RefusalKind::BudgetBusy => {
                EmbedError::Ends(Ending::Asleep)
            }
            RefusalKind::Unavailable if self.services.draining.is_cancelled() => {
                EmbedError::Ends(Ending::Moved)
            }
            RefusalKind::Unavailable | RefusalKind::DeadKey => return Err(stopped(refusal)),
            _ => EmbedError::Ends(failed(ErrorCode::ModelError, refusal.message)),
        }))
    }
}
