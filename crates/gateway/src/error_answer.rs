//! A provider's error, as the gateway's clients get it.

use wire::classify::{Class, Classified};
use wire::errors;

use crate::answer::{Answer, ProviderFailure};
use crate::refusal::RefusalKind;
use crate::upstream::{Exchange, Received};

impl Exchange<'_> {
    pub(crate) fn error_answer(
        &self,
        status: u16,
        error: &Classified,
        text: &str,
        received: &Received,
    ) -> Answer {
        let misconfigured = |what: &str| Answer::Refused(self.failed(RefusalKind::Misconfigured, what));
        if error.class == Class::BadKey {
            // Its own words may quote part of the key.
            let source = &self.provider.key_source;
            return misconfigured(&format!("does not take its key. Check {source} where the worker runs."));
        } else if (300..400).contains(&status) {
            return misconfigured("answered with a redirect, which is never followed. Check its base URL.");
        }
        let body = if received.status == Some(status) && errors::has_usual_shape(text) {
            text.to_owned()
        } else {
            // Clients compact their conversation on this code.
            let code =
                if error.class == Class::Overflow { "context_length_exceeded" } else { "provider_error" };
            let message = format!("the provider {:?} answered {status}: {}", self.provider.name, error.words);
            errors::body(self.api, status, code, &message).to_string()
        };
        let may_retry = match (error.class, received.header("x-should-retry")) {
            (Class::Retry | Class::BadRequest, Some(advice)) => advice == "true",
            (class, _) => class == Class::Retry,
        };
        Answer::Error(ProviderFailure {
            class: error.class,
            status,
            words: error.words.clone(),
            body,
            broke_reply: error.reply.as_ref().is_some_and(|reply| reply.has_output()),
            may_retry,
            retry_after: received.retry_after().or(error.retry_after),
        })
    }
}
