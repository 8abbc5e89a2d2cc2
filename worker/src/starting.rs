//! What the worker's port answers before the worker is ready.

use std::os::fd::AsFd;

use axum::http::StatusCode;
use axum::http::header::CONNECTION;
use tokio::net::TcpListener;

/// Answers every request with a 503 for as long as it is polled, so that no probe hangs while the worker starts.
pub async fn refuse_until_ready(listener: &TcpListener) -> std::io::Error {
    let answer = async || {
        (
            StatusCode::SERVICE_UNAVAILABLE,
            [(CONNECTION, "close")],
            "the worker is not ready; its log says why\n",
        )
    };
    let serve = async {
        let twin = TcpListener::from_std(listener.as_fd().try_clone_to_owned()?.into())?;
        axum::serve(twin, axum::Router::new().fallback(answer)).await?;
        std::future::pending::<std::io::Result<std::convert::Infallible>>().await
    };
    let Err(error) = serve.await;
    error
}
