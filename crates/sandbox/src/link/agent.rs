//! The services that an agent's sandbox has, and a server's lacks.

use std::sync::{Arc, OnceLock};

use anyhow::Context;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use outbound::Redactor;
use parking_lot::Mutex;
use runtime::link::{Channel, Job, Service};
use tokio_util::sync::CancellationToken;

use super::files::Files;
use super::handler::LinkHandler;
use super::host::{self, Prefetch};
use super::volumes::Volumes;
use crate::redaction::redact_requests;
use crate::registry::Pushes;
use crate::relay::Relay;
use crate::spec::{AgentRun, Stream};

pub struct Agent<T> {
    pub run: Arc<T>,
    /// For the built-in loop, until it asks.
    pub prefetch: Mutex<Option<Prefetch>>,
    pub relay: Relay,
    pub redactor: Redactor,
    pub volumes: Volumes,
    pub pushes: Arc<Pushes>,
    pub gateway: OnceLock<axum::Router>,
}

impl<T: AgentRun> LinkHandler for Agent<T> {
    fn launched(&self, job: &Job) {
        *self.prefetch.lock() = matches!(job, Job::Loop(_)).then(|| Prefetch::begin(self.run.clone()));
    }

    fn started(&self) {
        self.run.started();
    }

    async fn saves_when_stopped(&self) -> bool {
        self.run.saves_when_stopped().await
    }

    fn output(&self, stream: Stream, bytes: &[u8]) {
        self.run.output(stream, bytes);
    }

    async fn serve(
        &self,
        service: Service,
        mut channel: Channel,
        files: &Files,
        closing: &CancellationToken,
    ) -> anyhow::Result<()> {
        // The relay has a query to cancel when the link closes.
        if service == Service::Sql {
            self.relay.serve(channel, &*self.run, closing).await;
            return Ok(());
        }
        let serve = async {
            match service {
                Service::Host => {
                    let prefetch = self.prefetch.lock().take().context("it runs no loop")?;
                    return host::serve(&mut channel, &*self.run, prefetch, files, &self.redactor).await;
                }
                Service::Volumes => return self.volumes.serve(&mut channel).await,
                Service::Images => _ = self.pushes.serve(&mut channel).await,
                _ => {
                    let routes =
                        self.gateway.get_or_init(|| redact_requests(&self.redactor, self.run.gateway()));
                    let gateway = TowerToHyperService::new(routes.clone());
                    let http = hyper::server::conn::http1::Builder::new();
                    _ = http.serve_connection(TokioIo::new(channel), gateway).await;
                }
            }
            Ok(())
        };
        closing.run_until_cancelled(serve).await.unwrap_or(Ok(()))
    }
}
