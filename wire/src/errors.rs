//! Errors in each API's own shape, and what a provider's error means.

use serde_json::{Value, json};

use crate::Api;
use crate::items::string;

pub fn body(api: Api, status: u16, code: &str, message: &str) -> Value {
    let kind = match status {
        401 => "authentication_error",
        403 => "permission_error",
        404 => "not_found_error",
        413 if api == Api::Messages => "request_too_large",
        429 => "rate_limit_error",
        400..500 => "invalid_request_error",
        _ => "api_error",
    };
    match api {
        Api::Messages => json!({"type": "error", "error": {"type": kind, "code": code, "message": message}}),
        _ => json!({"error": {"type": kind, "code": code, "message": message, "param": null}}),
    }
}

/// The event that ends a stream which broke.
pub fn event(api: Api, code: &str, message: &str) -> String {
    let mut error = body(api, 502, code, message);
    if api == Api::Chat {
        return format!("data: {error}\n\n");
    }
    error["type"] = "error".into();
    format!("event: error\ndata: {error}\n\n")
}

#[derive(Debug)]
pub struct ProviderError {
    pub message: String,
    /// Its type and code, and for good measure its message, in lower case.
    signs: String,
}

impl ProviderError {
    /// `None` if the text holds no error in the shape that SDKs read.
    pub fn parse(text: &str) -> Option<ProviderError> {
        let body: Value = serde_json::from_str(text).ok()?;
        let error = &body["error"];
        let message = error["message"].as_str()?;
        let signs = [string(&error["type"]), string(&error["code"]), message].join(" ").to_lowercase();
        Some(ProviderError { message: message.into(), signs })
    }

    pub fn is_overflow(&self) -> bool {
        self.shows(&[
            "context_length_exceeded",
            "exceed_context_size",
            "prompt is too long",
            "maximum context length",
        ])
    }

    pub fn is_out_of_credit(&self) -> bool {
        self.shows(&["insufficient_quota", "billing", "credit balance", "usage limit", "spend limit"])
    }

    fn shows(&self, signs: &[&str]) -> bool {
        signs.iter().any(|sign| self.signs.contains(sign))
    }
}
