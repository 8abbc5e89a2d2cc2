//! `pg-agents worker`: puts the parts together, starts them, and drains on a signal.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use axum::serve::ListenerExt;
use base::supervisor::{first_panic, supervise};
use gateway::{Gateway, Providers};
use outbound::Secrets;
use pg::Target;
use pg::password::RoleLookup;
use sandbox::Sandboxes;
use sandbox::cluster::Cluster;
use store::Store;
use store::workers::Registration;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::callbacks::Callbacks;
use crate::config::{Settings, Tables};
use crate::drafts::DraftWriter;
use crate::lease::{Lease, VERSION};
use crate::listener::listen;
use crate::run::{ExternalTools, Logins, RunServices};
use crate::scheduler::Scheduler;
use crate::scopes::Scopes;
use crate::scripted::ScriptedProvider;
use crate::servers::{Launcher, Servers};
use crate::{automation, health, maintenance};

/// How long stopped runs get to record their ends, before they are left to another worker's recovery.
const LAST_WRITES: Duration = Duration::from_secs(15);

/// What the dashboard and `/mcp` need of a worker.
pub struct ForClients {
    pub roles: Arc<dyn RoleLookup>,
    /// Reaches the server directly, and never through a pooler.
    pub sessions: Target,
    pub servers: Arc<Servers>,
}

/// What they add to the worker's own routes.
pub struct ClientRoutes {
    pub on_port: axum::Router,
    pub on_links: axum::Router,
}

pub async fn serve(
    settings: Settings,
    mut tables: Tables,
    start_clients: impl FnOnce(ForClients) -> anyhow::Result<ClientRoutes>,
) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut signalled = async || tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} };
    let listener = TcpListener::bind(settings.listen).await;
    let listener = listener
        .with_context(|| format!("could not listen on {}; pass another --listen", settings.listen))?;
    let scripted = ScriptedProvider::add_to(&mut tables.providers, listener.local_addr()?)?;
    let (providers, secrets) = (Providers::new(tables.providers)?, Arc::new(Secrets::new(tables.secrets)?));
    let target = Target::of_worker(None)?;
    let sessions = match &settings.session_database_url {
        Some(url) => Target::of_worker(Some(url)).context("--session-database-url is wrong")?,
        None => target.clone(),
    };
    let store = Store::new(&target, &sessions, settings.sql_timeout())?;
    let (cluster, k8s_scopes) = (Arc::new(Cluster::default()), serde_json::json!(tables.k8s_scopes));
    // On a copy of a database, this waits for an admin.
    let (lease, sandboxes) = tokio::select! {
        ready = register(&settings, &store, [&target, &sessions], &providers, &cluster, k8s_scopes, &secrets) => ready?,
        error = health::refuse_until_ready(&listener) => return Err(error.into()),
        () = signalled() => return Ok(()),
    };
    tracing::info!("listening on {}", listener.local_addr()?);

    let (draining, stopping) = (CancellationToken::new(), CancellationToken::new());
    let [work_hint, stop_hint, automation_hint, callback_hint] = <[Arc<Notify>; 4]>::default();
    let (hosts, sandbox_limits) = (settings.outbound.hosts(), settings.sandbox_limits);
    let gateway = Arc::new(Gateway::new(store.clone(), providers, settings.max_calls_per_run.into()));
    let launcher = Launcher::new(&settings.servers, sandboxes.clone(), sandbox_limits, hosts.clone());
    let servers = Servers::new(store.clone(), sessions.clone(), secrets.clone(), launcher);
    let roles = Arc::new(store.clone());
    let clients = start_clients(ForClients { roles, sessions: sessions.clone(), servers: servers.clone() })?;
    let scopes = Scopes::new(cluster, tables.k8s_scopes);
    let drafts = Arc::new(DraftWriter::default());
    tokio::spawn(supervise("the writing of drafts", drafts.clone().keep_writing(store.clone())));
    let runs = RunServices {
        store: store.clone(),
        gateway: gateway.clone(),
        sandboxes: sandboxes.clone(),
        sandbox_limits,
        link_routes: gateway.router().merge(clients.on_links),
        tools: ExternalTools { servers: servers.clone(), scopes, hosts: hosts.clone(), secrets },
        logins: Logins::new(sessions.clone(), settings.max_agent_connections.into()),
        drafts,
        sql_timeout: settings.sql_timeout(),
        callback_hint: callback_hint.clone(),
        draining: draining.clone(),
        stopping: stopping.clone(),
        // The other half is for reading the rest of the replies whose agents have moved to another worker.
        reply_grace: settings.call_drain() / 2,
        caps: Default::default(),
        setups: Default::default(),
        programs: Default::default(),
    };
    let scheduler = Scheduler {
        store: store.clone(),
        lease: lease.clone(),
        runs: Arc::new(runs),
        max_running: settings.max_running(),
        max_sandboxes: settings.max_sandboxes(),
        work_hint: work_hint.clone(),
        stop_hint: stop_hint.clone(),
        callback_hint: callback_hint.clone(),
        draining: draining.clone(),
        last_claim: watch::Sender::new(None),
    };

    let is_lease_held = {
        let lease = lease.clone();
        move || lease.is_held()
    };
    let routes = (gateway.router().merge(clients.on_port).merge(scripted.router(&store)))
        .route("/healthz", health::route(lease.clone(), scheduler.last_claim.subscribe(), draining.clone()))
        .route("/metrics", telemetry::metrics_route(store.clone(), settings.max_running(), is_lease_held));
    let traces = telemetry::Exporter::start(&store);
    let server = axum::serve(listener.tap_io(|stream| _ = stream.set_nodelay(true)), routes);
    tokio::spawn(supervise("the HTTP server", server.into_future()));
    let room_hint = work_hint.clone();
    let sharing = gateway.clone().keep_sharing_pauses(move || room_hint.notify_one());
    tokio::spawn(supervise("the sharing of pauses", sharing));
    let callbacks = Callbacks::new(store.clone(), callback_hint, stopping.clone());
    tokio::spawn(supervise("the search for callbacks", callbacks.clone().serve()));
    let mut background = start_maintenance(&settings, &store, sandboxes.clone(), gateway.clone());
    background.spawn(supervise(
        "automation",
        automation::serve(store, hosts, automation_hint.clone(), draining.clone()),
    ));
    background.spawn(supervise("the listener", async move {
        let (work, stop) = (|| work_hint.notify_one(), || stop_hint.notify_one());
        let automation = || automation_hint.notify_one();
        listen(
            &sessions,
            &[("agents_work", &work), ("agents_stop", &stop), ("agents_automation", &automation)],
        )
        .await;
    }));
    let mut renewals = tokio::spawn(lease.clone().keep_renewing());
    let scheduler = tokio::spawn(supervise("the scheduler", scheduler.run()));

    let outcome = tokio::select! {
        () = signalled() => Ok(()),
        error = &mut renewals => Err(error?),
        error = first_panic() => {
            // What is left of the worker may never finish a drain.
            stopping.cancel();
            gateway.abandon_calls();
            Err(error)
        }
    };
    tracing::info!("draining; a second signal stops at once");
    draining.cancel();
    let drained = async {
        let _ = scheduler.await;
        background.abort_all();
        gateway.until_idle().await;
        callbacks.until_idle().await;
    };
    let out_of_time = async {
        let deadlines = async {
            sleep(settings.drain()).await;
            stopping.cancel();
            tracing::info!("stopping the runs that are left, and waiting for model calls in flight");
            sleep(settings.call_drain()).await;
        };
        if !stopping.is_cancelled() {
            tokio::select! { () = deadlines => {}, () = signalled() => {} }
        }
        stopping.cancel();
        gateway.abandon_calls();
        sleep(LAST_WRITES).await;
    };
    tokio::select! { () = drained => {}, () = out_of_time => {} }
    tokio::join!(servers.stop(), sandboxes.remove_spares());
    renewals.abort();
    lease.give_up().await;
    traces.flush().await;
    outcome
}

/// Takes the lease, and sets up what needs one.
async fn register(
    settings: &Settings,
    store: &Store,
    [target, sessions]: [&Target; 2],
    providers: &Providers,
    cluster: &Arc<Cluster>,
    k8s_scopes: serde_json::Value,
    secrets: &Arc<Secrets>,
) -> anyhow::Result<(Arc<Lease>, Arc<Sandboxes>)> {
    let sources = Arc::new(settings.images.sources(settings.outbound.hosts())?);
    let worker = Registration {
        host: std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default().trim().to_owned(),
        version: VERSION,
        max_running: settings.max_running(),
        lease: settings.lease(),
        allowed_hosts: settings.outbound.allow_host.clone(),
        k8s_scopes,
        secrets: secrets.hosts_by_owner(),
    };
    let (lease, install) = Lease::take(store.clone(), worker).await?;
    let connection = target.connect().await?;
    for target in [target, sessions] {
        target.learn_login_rules(&connection).await?;
    }
    let offers: Vec<_> = providers.with_keys().filter_map(default_model).collect();
    match store.offer_default_model(&offers).await? {
        Some(model) => tracing::info!("the default model is {model}"),
        None => tracing::warn!(
            "there is no default model; set OPENAI_API_KEY or ANTHROPIC_API_KEY, or register one"
        ),
    }
    let sandboxes = Sandboxes::new(sandbox::Options {
        backend: settings.sandbox,
        state_dir: settings.state_dir()?,
        link_volume: settings.link_volume.clone(),
        agentctl: settings.agentctl.clone(),
        images_dir: settings.images_dir.clone(),
        install,
        sessions: sessions.clone(),
        store: store.clone(),
        max_workspace_bytes: settings.max_workspace_mb << 20,
        volume_cache_bytes: settings.volume_cache_mb << 20,
        allows_unenforced_limits: settings.allow_unenforced_limits,
        spares: settings.spares(),
        lease: settings.lease(),
        hosts: settings.outbound.hosts(),
        secrets: secrets.clone(),
        sources,
        kubernetes: settings.kubernetes.clone(),
        cluster: cluster.clone(),
    });
    match sandboxes.await {
        Ok(sandboxes) => Ok((Arc::new(lease), Arc::new(sandboxes))),
        Err(error) => {
            lease.give_up().await;
            Err(error)
        }
    }
}

fn start_maintenance(
    settings: &Settings,
    store: &Store,
    sandboxes: Arc<Sandboxes>,
    gateway: Arc<Gateway>,
) -> JoinSet<Option<()>> {
    let mut tasks = JoinSet::new();
    let sessions = maintenance::end_overdue_sessions(store.clone(), settings.sql_timeout());
    tasks.spawn(supervise("the ending of overdue sessions", sessions));
    let orphans = maintenance::remove_orphaned_sandboxes(store.clone(), sandboxes, settings.lease());
    tasks.spawn(supervise("the removal of orphaned sandboxes", orphans));
    tasks.spawn(supervise("the ending of waits for providers", gateway.clone().keep_ending_provider_waits()));
    tasks.spawn(supervise("the carrying of batches", gateway.clone().keep_carrying_batches()));
    tasks.spawn(supervise("the forgetting of external runs", maintenance::forget_external_runs(gateway)));
    if let Some(retention) = settings.retention() {
        tasks.spawn(supervise("the purge", maintenance::purge_old_trees(store.clone(), retention)));
    }
    tasks
}

/// The shipped model to use with a provider's key when no default is set: capable, at a middling price.
pub fn default_model(provider: &str) -> Option<&'static str> {
    match provider {
        "openai" => Some("gpt-6.2-sol"),
        "anthropic" => Some("claude-sonnet-5-5"),
        _ => None,
    }
}
