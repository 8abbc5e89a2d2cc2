//! What a call's client gets: a reply, a stream, a provider's error or a refusal.

use std::time::Duration;

use bytes::Bytes;
use runtime::transcript::Entry;
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};
use tokio_util::task::task_tracker::TaskTrackerToken;
use wire::classify::Class;
use wire::{Api, errors};

use crate::refusal::Refusal;

pub struct ProviderFailure {
    pub class: Class,
    /// The status that the error stands for, even if it came under a 200.
    pub status: u16,
    pub words: String,
    /// The error in the API's own shape, whatever it came as.
    pub body: String,
    /// The model had begun its reply.
    pub broke_reply: bool,
    pub may_retry: bool,
    pub retry_after: Option<Duration>,
}

pub enum Answer {
    /// `entries` are what was added to the transcript, and `words` the provider's reason for its `class`.
    Reply {
        body: Bytes,
        entries: Vec<Entry>,
        class: Class,
        words: String,
    },
    Stream(mpsc::UnboundedReceiver<Bytes>),
    Error(ProviderFailure),
    Refused(Refusal),
}

/// Where a call's answer goes. A stream's goes as soon as its first event has come.
pub(crate) struct Responder {
    answer: Option<oneshot::Sender<Answer>>,
    stream: Option<mpsc::UnboundedSender<Bytes>>,
    /// The run's end waits for this, since the call may add to its transcript.
    pub holds_run: Option<TaskTrackerToken>,
    /// What bounds the number of such calls in memory: one of its run's places, or room among the answered calls.
    pub permit: Option<OwnedSemaphorePermit>,
}

impl Responder {
    pub(crate) fn new(
        answer: oneshot::Sender<Answer>,
        run: TaskTrackerToken,
        permit: Option<OwnedSemaphorePermit>,
    ) -> Responder {
        Responder { answer: Some(answer), stream: None, holds_run: Some(run), permit }
    }

    pub(crate) fn has_answered(&self) -> bool {
        self.answer.is_none()
    }

    pub(crate) fn has_begun_stream(&self) -> bool {
        self.stream.is_some()
    }

    pub(crate) fn finish(&mut self, api: Api, last: Answer) {
        match (self.answer.take(), last) {
            (Some(answer), last) => _ = answer.send(last),
            (None, Answer::Reply { body, .. }) => self.pass_on(body),
            (None, Answer::Refused(refusal)) => {
                self.pass_on(errors::event(api, refusal.kind.as_http().1, &refusal.message).into());
            }
            (None, _) => {}
        }
        self.stream = None;
    }

    pub(crate) fn pass_on(&mut self, event: Bytes) {
        if let Some(answer) = self.answer.take() {
            let (stream, events) = mpsc::unbounded_channel();
            self.stream = Some(stream);
            let _ = answer.send(Answer::Stream(events));
        }
        self.stream.iter().for_each(|stream| _ = stream.send(event.clone()));
    }
}

impl From<Refusal> for Answer {
    fn from(refusal: Refusal) -> Answer {
        Answer::Refused(refusal)
    }
}
