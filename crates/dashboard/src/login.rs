//! Logging in with a Postgres role and its password, and out again.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Form, Query, State};
use axum::http::header::SET_COOKIE;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{Html, IntoResponse, Redirect, Response};
use base::secret::Secret;
use maud::html;
use pg::DbError;
use serde::Deserialize;
use tokio::time::{Instant, sleep_until};

use crate::connections::Failure;
use crate::error::PageError;
use crate::html::standalone_page;
use crate::sessions::Session;
use crate::state::Dashboard;
use crate::viewer::PostedForm;

/// Every refusal takes this long, so its time does not tell whether the role exists.
const REFUSAL_DELAY: Duration = Duration::from_secs(1);
/// Postgres cuts a longer name short, which would give one role many names to be guessed under.
const LONGEST_ROLE: usize = 63;

#[derive(Deserialize)]
pub struct Destination {
    #[serde(default)]
    next: String,
}

#[derive(Deserialize)]
pub struct Login {
    role: String,
    password: Secret,
    #[serde(default)]
    next: String,
}

pub async fn form(Query(Destination { next }): Query<Destination>) -> Html<String> {
    page(None, &next)
}

pub async fn log_in(
    State(dashboard): State<Arc<Dashboard>>,
    request: HeaderMap,
    Form(Login { role, password, next }): Form<Login>,
) -> Result<Response, PageError> {
    let session = Session::new(&role[..role.floor_char_boundary(LONGEST_ROLE)], password);
    // As a task of its own, so that hanging up does not cut the pause short.
    let attempt = tokio::spawn(attempt(dashboard.clone(), session.clone())).await;
    match attempt.unwrap_or_else(|error| Err(DbError::unavailable(error))) {
        Ok(()) => {
            tracing::info!(role = ?session.role, "logged in to the dashboard");
            let cookie = dashboard.sessions.open(session, &request);
            Ok(([(SET_COOKIE, cookie)], Redirect::to(local_path(&next))).into_response())
        }
        Err(DbError::Refused { message, .. }) => {
            tracing::warn!(role = ?session.role, reason = ?message, "refused a login to the dashboard");
            Ok((StatusCode::UNAUTHORIZED, page(Some(&session.role), &next)).into_response())
        }
        Err(unavailable) => Err(unavailable.into()),
    }
}

async fn attempt(dashboard: Arc<Dashboard>, session: Arc<Session>) -> Result<(), DbError> {
    let _turn = dashboard.logins.acquire(session.role.clone()).await;
    let began = Instant::now();
    match dashboard.connections.query::<bool>(&session, "SELECT true", &[]).await {
        Ok(_) => Ok(()),
        Err(Failure::Login(error) | Failure::Query(error)) => {
            sleep_until(began + REFUSAL_DELAY).await;
            Err(error)
        }
    }
}

/// A link to the login must not lead on to another site. Browsers read `\` as `/`, and skip tabs.
fn local_path(next: &str) -> &str {
    let is_plain = next.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'\\');
    if is_plain && next.starts_with('/') && !next.starts_with("//") { next } else { "/" }
}

pub async fn log_out(form: PostedForm) -> impl IntoResponse {
    ([(SET_COOKIE, form.viewer.log_out())], Redirect::to("/login"))
}

fn page(refused_role: Option<&str>, next: &str) -> Html<String> {
    let body = html! {
        h1 { "Log in" }
        p.muted { "Use your Postgres role. You will see what it sees." }
        @if refused_role.is_some() {
            p.callout.bad role="alert" {
                strong { "The role or the password is wrong." }
                " The role needs a password, and to be in agents_user or agents_admin. The worker's log says more."
            }
        }
        form.stack method="post" action="/login" {
            input type="hidden" name="next" value=(local_path(next));
            label {
                "Role"
                input name="role" value=[refused_role] autocomplete="username" autocapitalize="none"
                    spellcheck="false" required autofocus[refused_role.is_none()];
            }
            label {
                "Password"
                input name="password" type="password" autocomplete="current-password" required
                    autofocus[refused_role.is_some()];
            }
            button.primary type="submit" { "Log in" }
        }
    };
    standalone_page("Log in", body)
}
