//! What the buttons do. Each calls one public function, and goes back to its page.

use std::sync::Arc;

use axum::Router;
use axum::extract::Path;
use axum::response::Redirect;
use axum::routing::post;
use client::format::parse_usd;
use pg::{Params, params};
use uuid::Uuid;

use crate::error::PageError;
use crate::state::Dashboard;
use crate::viewer::PostedForm;

pub fn routes() -> Router<Arc<Dashboard>> {
    Router::new()
        .route("/agents/{id}/message", post(message))
        .route("/agents/{id}/cancel", post(cancel))
        .route("/agents/{id}/resume", post(resume))
        .route("/agents/{id}/budget", post(set_budget))
        .route("/questions/{id}", post(answer))
        .route("/approvals/{id}", post(decide))
}

type Done = Result<Redirect, PageError>;

async fn call(form: &PostedForm, function: &str, params: Params<'_>) -> Result<(), PageError> {
    form.viewer.query::<bool>(&format!("SELECT true FROM agents.{function}"), params).await.map(drop)
}

async fn message(Path(id): Path<Uuid>, form: PostedForm) -> Done {
    call(&form, "send_text($1, $2)", params![id, form.required("text")?]).await?;
    Ok(Redirect::to(&format!("/agents/{id}/transcript?done=sent#end")))
}

async fn cancel(Path(id): Path<Uuid>, form: PostedForm) -> Done {
    call(&form, "cancel_agent($1)", params![id]).await?;
    Ok(Redirect::to(&format!("/agents/{id}?done=cancelled")))
}

async fn resume(Path(id): Path<Uuid>, form: PostedForm) -> Done {
    let reopened: Option<i64> = form.viewer.query("SELECT agents.resume_agent($1)", params![id]).await?;
    let done = if reopened > Some(0) { "resumed" } else { "idle" };
    Ok(Redirect::to(&format!("/agents/{id}?done={done}")))
}

async fn set_budget(Path(id): Path<Uuid>, form: PostedForm) -> Done {
    let usd = parse_usd(&form.required("budget_usd")?);
    let usd = usd
        .map_err(|_| PageError::bad_request("The budget is not a number", "Write dollars, such as 2.50."))?;
    call(&form, "set_budget($1, $2::numeric)", params![id, usd.to_string()]).await?;
    Ok(Redirect::to(&format!("/agents/{id}?done=budget")))
}

async fn answer(Path(id): Path<Uuid>, form: PostedForm) -> Done {
    call(&form, "answer($1, $2)", params![id, form.required("text")?]).await?;
    Ok(Redirect::to("/inbox?done=answered"))
}

async fn decide(Path(id): Path<Uuid>, form: PostedForm) -> Done {
    let (is_approved, done) = match form.required("decision")?.as_str() {
        "approve" => (true, "approved"),
        "refuse" => (false, "refused"),
        _ => return Err(PageError::bad_request("That is not a decision", "It is either approve or refuse.")),
    };
    call(&form, "decide_approval($1, $2, $3)", params![id, is_approved, form.field("reason")]).await?;
    Ok(Redirect::to(&format!("/inbox?done={done}")))
}
