//! The logged-in user of a request. Every read and action is SQL that runs as that user's role.

use std::collections::HashMap;
use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use maud::{Markup, html};
use pg::{DbError, Params};
use serde::de::DeserializeOwned;
use tokio_postgres::types::{FromSqlOwned, Json};

use crate::connections::Failure;
use crate::error::PageError;
use crate::sessions::Session;
use crate::state::Dashboard;

pub struct Viewer {
    dashboard: Arc<Dashboard>,
    pub session: Arc<Session>,
    /// Names the notice to show, after a form has redirected here.
    pub done: Option<String>,
}

/// A form that carries its session's token.
pub struct PostedForm {
    pub viewer: Viewer,
    fields: HashMap<String, String>,
}

impl FromRequestParts<Arc<Dashboard>> for Viewer {
    type Rejection = PageError;

    async fn from_request_parts(
        request: &mut Parts,
        dashboard: &Arc<Dashboard>,
    ) -> Result<Viewer, PageError> {
        let Some(session) = dashboard.sessions.find(&request.headers) else {
            let here = request.uri.path_and_query().map(|here| here.to_string());
            return Err(PageError::LoggedOut {
                next: here.filter(|here| request.method.is_safe() && here != "/"),
            });
        };
        let done = fields_of(request.uri.query().unwrap_or_default().as_bytes()).remove("done");
        Ok(Viewer { dashboard: dashboard.clone(), session, done })
    }
}

fn fields_of(encoded: &[u8]) -> HashMap<String, String> {
    url::form_urlencoded::parse(encoded).into_owned().collect()
}

impl Viewer {
    /// The only value of a query that has one row or none.
    pub async fn query<T: FromSqlOwned>(
        &self,
        sql: &str,
        params: Params<'_>,
    ) -> Result<Option<T>, PageError> {
        match self.dashboard.connections.query(&self.session, sql, params).await {
            Ok(value) => Ok(value),
            Err(Failure::Login(DbError::Refused { .. })) => {
                self.log_out();
                Err(PageError::LoggedOut { next: None })
            }
            Err(Failure::Login(error) | Failure::Query(error)) => Err(error.into()),
        }
    }

    /// A query's JSON. If it has no row, there is no such `noun`.
    pub async fn find<T: DeserializeOwned>(
        &self,
        noun: &str,
        sql: &str,
        params: Params<'_>,
    ) -> Result<T, PageError> {
        self.query(sql, params).await?.map(|Json(value)| value).ok_or_else(|| PageError::not_found(noun))
    }

    /// The JSON of a query that always has a row.
    pub async fn read<T: DeserializeOwned>(&self, sql: &str, params: Params<'_>) -> Result<T, PageError> {
        self.find("page", sql, params).await
    }

    pub fn form(&self, action: &str, fields: Markup) -> Markup {
        html! {
            form method="post" action=(action) {
                input type="hidden" name="csrf" value=(self.session.form_token.expose());
                (fields)
            }
        }
    }

    /// Returns the `Set-Cookie` header that logs the browser out.
    pub fn log_out(&self) -> String {
        self.dashboard.connections.close_for(&self.session);
        self.dashboard.sessions.close(&self.session)
    }
}

impl FromRequest<Arc<Dashboard>> for PostedForm {
    type Rejection = Response;

    async fn from_request(request: Request, dashboard: &Arc<Dashboard>) -> Result<PostedForm, Response> {
        let (mut parts, body) = request.into_parts();
        let viewer =
            Viewer::from_request_parts(&mut parts, dashboard).await.map_err(PageError::into_response)?;
        let body = Bytes::from_request(Request::from_parts(parts, body), dashboard).await;
        let fields = fields_of(&body.map_err(IntoResponse::into_response)?);
        if !fields.get("csrf").is_some_and(|token| viewer.session.form_token.matches(token.as_bytes())) {
            return Err(PageError::forged().into_response());
        }
        Ok(PostedForm { viewer, fields })
    }
}

impl PostedForm {
    /// A field as it was typed: browsers send each newline as CRLF. `None` if it is blank.
    pub fn field(&self, name: &str) -> Option<String> {
        self.fields.get(name).filter(|text| !text.trim().is_empty()).map(|text| text.replace("\r\n", "\n"))
    }

    pub fn required(&self, name: &str) -> Result<String, PageError> {
        let missing =
            || PageError::bad_request(format!("The field \"{name}\" is empty"), "Go back, and fill it in.");
        self.field(name).ok_or_else(missing)
    }
}
