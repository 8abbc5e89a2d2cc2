//! The providers that the operator set up. Their keys exist nowhere else.

use std::collections::{BTreeMap, HashMap};
use std::num::{NonZeroU32, NonZeroU64};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use base::fair::{Line, Rank};
use base::secret::{Secret, unset_variable};
use bytes::Bytes;
use reqwest::header::{HeaderMap, HeaderValue};
use reqwest::{Method, RequestBuilder, Url};
use serde::Deserialize;
use store::model::Model;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use wire::Api;
use wire::dialect::Dialect;
use wire::rate_limits::Unit;

use crate::control::Controller;
use crate::credentials::{Credentials, KeySource, fixed_headers};
use crate::limiter::Limiter;
use crate::refusal::{Refusal, RefusalKind};

/// The providers that need only variables: name, prefix of the variables, and the usual address.
const WELL_KNOWN: [(&str, &str, &str); 2] = [
    ("openai", "OPENAI", "https://api.openai.com/v1"),
    ("anthropic", "ANTHROPIC", "https://api.anthropic.com"),
];
/// A model says nothing while it thinks, so by default it may be silent for as long as its cap takes at this speed.
const SLOWEST_TOKENS_PER_SECOND: u64 = 20;
const ANTHROPIC_VERSION: &str = "2023-06-01";

/// A `[providers.NAME]` table of the config file.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ProviderSettings {
    #[serde(default, deserialize_with = "checked_base_url")]
    base_url: Option<String>,
    api_key: Option<Secret>,
    api_key_env: Option<String>,
    api_key_file: Option<PathBuf>,
    #[serde(default)]
    headers: BTreeMap<String, Secret>,
    max_in_flight: Option<NonZeroU32>,
    connect_timeout_seconds: Option<NonZeroU64>,
    silence_timeout_seconds: Option<NonZeroU64>,
    max_retries: Option<u32>,
    cache_wait_seconds: Option<u16>,
    requests_per_minute: Option<NonZeroU64>,
    tokens_per_minute: Option<NonZeroU64>,
    #[serde(default)]
    models: BTreeMap<String, ModelLimits>,
}

/// A `[providers.NAME.models.MODEL]` table.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct ModelLimits {
    requests_per_minute: Option<NonZeroU64>,
    tokens_per_minute: Option<NonZeroU64>,
}

pub struct Provider {
    pub name: String,
    in_flight: Arc<Semaphore>,
    waiting_for_slot: Line,
    silence_timeout: Duration,
    has_own_silence_timeout: bool,
    pub max_retries: u32,
    /// How long a batch waits for its first call to write the prompt cache.
    pub(crate) cache_wait: Duration,
    pub(crate) limiter: Limiter,
    /// Where the key comes from, for when it is wrong.
    pub key_source: String,
    credentials: Credentials,
    /// One for each of `Api::ALL`.
    endpoints: Vec<Url>,
    embeddings_endpoint: Url,
    http: reqwest::Client,
}

pub struct Providers {
    by_name: HashMap<String, Arc<Provider>>,
    pub(crate) pause_changed: Arc<Notify>,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

impl Providers {
    pub fn new(mut settings: BTreeMap<String, ProviderSettings>) -> anyhow::Result<Providers> {
        for (name, prefix, usual_url) in WELL_KNOWN {
            let (key, url) = (format!("{prefix}_API_KEY"), variable(&format!("{prefix}_BASE_URL")));
            if variable(&key).is_some() || url.is_some() || settings.contains_key(name) {
                let provider = settings.entry(name.to_owned()).or_default();
                provider.base_url = url.or(provider.base_url.take()).or(Some(usual_url.to_owned()));
                if variable(&key).is_some() && provider.api_key.is_none() && provider.api_key_file.is_none() {
                    provider.api_key_env.get_or_insert(key);
                }
            }
        }
        let pause_changed = Arc::<Notify>::default();
        let build = |(name, settings): (String, ProviderSettings)| {
            let provider = Provider::new(&name, settings, pause_changed.clone())
                .with_context(|| format!("the provider {name:?} is set up wrongly"))?;
            anyhow::Ok((name, Arc::new(provider)))
        };
        let by_name = settings.into_iter().map(build).collect::<Result<_, _>>()?;
        Ok(Providers { by_name, pause_changed })
    }

    pub fn names(&self) -> Vec<String> {
        self.by_name.keys().cloned().collect()
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = &Arc<Provider>> {
        self.by_name.values()
    }

    /// The well-known providers whose keys this worker has.
    pub fn with_keys(&self) -> impl Iterator<Item = &'static str> {
        let has_key =
            |name: &&str| self.by_name.get(*name).is_some_and(|provider| provider.credentials.has_key());
        WELL_KNOWN.into_iter().map(|(name, ..)| name).filter(has_key)
    }

    /// What the model's server takes.
    pub fn dialect_of(&self, model: &Model) -> Dialect {
        let host = self.by_name.get(&model.provider).and_then(|provider| provider.endpoints[0].host_str());
        model
            .dialect
            .unwrap_or_else(|| Dialect::of(host.unwrap_or_default(), &model.provider, &model.upstream_model))
    }

    pub fn get(&self, name: &str) -> Result<Arc<Provider>, Refusal> {
        self.by_name.get(name).cloned().ok_or_else(|| {
            let advice = format!("Set {} where the worker runs, and restart it.", usual_key_source(name, ""));
            RefusalKind::NoProvider.because(format!("the worker has no provider {name:?}. {advice}"))
        })
    }
}

fn base_url(text: &str) -> anyhow::Result<Url> {
    let url = Url::parse(text).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    url.context("base_url must be an http or https URL, such as http://localhost:11434/v1")
}

fn is_own_server(name: &str, base: &Url) -> bool {
    let host = base.host_str().unwrap_or_default();
    let address = host.trim_matches(['[', ']']).parse::<std::net::IpAddr>();
    host == "localhost" || address.is_ok_and(|address| address.is_loopback() || name == "scripted")
}

/// Checks it as the file is read, when its line is still known.
fn checked_base_url<'de, D: serde::Deserializer<'de>>(file: D) -> Result<Option<String>, D::Error> {
    let text = String::deserialize(file)?;
    base_url(&text).map(|_| Some(text)).map_err(serde::de::Error::custom)
}

fn usual_key_source(name: &str, key_in_file: &str) -> String {
    match WELL_KNOWN.iter().find(|(known, ..)| *known == name) {
        Some((_, prefix, _)) => format!("{prefix}_API_KEY"),
        None => format!("{key_in_file}[providers.{name}] in the config file"),
    }
}

impl Provider {
    fn new(name: &str, settings: ProviderSettings, pause_changed: Arc<Notify>) -> anyhow::Result<Provider> {
        let max_retries = settings.max_retries.unwrap_or(4);
        let mut controller = Controller::new(name, max_retries);
        let of_models = settings
            .models
            .iter()
            .map(|(model, it)| (Some(model.as_str()), it.requests_per_minute, it.tokens_per_minute));
        for (model, requests, tokens) in
            of_models.chain([(None, settings.requests_per_minute, settings.tokens_per_minute)])
        {
            for (unit, limit) in [(Unit::Requests, requests), (Unit::Tokens, tokens)] {
                limit.inspect(|limit| controller.set_limit(model, unit, limit.get() as f64));
            }
        }

        let base = base_url(&settings.base_url.unwrap_or_default())?;
        let endpoint = |api: Api, ending: &str| {
            // OpenAI's SDK takes a base with its version, and Anthropic's one without.
            let path = base.path().trim_end_matches('/');
            let lacks_version = path.is_empty() || api == Api::Messages && !path.ends_with("/v1");
            let mut url = base.clone();
            url.set_path(&[path, if lacks_version { "/v1" } else { "" }, ending].concat());
            url
        };

        let (key, key_source) = match (settings.api_key, settings.api_key_env, settings.api_key_file) {
            (key, None, None) => (key.map(KeySource::Fixed), usual_key_source(name, "api_key_env under ")),
            (None, Some(name), None) => {
                let key = variable(&name).with_context(|| unset_variable("api_key", &name))?;
                (Some(KeySource::Fixed(Secret::new(key))), name)
            }
            (None, None, Some(file)) => {
                (Some(KeySource::File(file.clone())), format!("api_key_file, {},", file.display()))
            }
            _ => bail!("give only one of api_key, api_key_env and api_key_file"),
        };
        let credentials = Credentials::new(key, fixed_headers(settings.headers)?)
            .with_context(|| format!("its key can't be used. Check {key_source} where the worker runs"))?;

        let seconds = |given: Option<NonZeroU64>, default| {
            Duration::from_secs(given.map_or(default, u64::from).min(1 << 24))
        };
        let http = reqwest::Client::builder()
            .redirect(reqwest::redirect::Policy::none())
            .retry(reqwest::retry::never())
            .connect_timeout(seconds(settings.connect_timeout_seconds, 10))
            // A call on a connection that the server has just closed is charged in full, so none is kept for long.
            .pool_idle_timeout(Duration::from_secs(if base.scheme() == "https" { 30 } else { 2 }))
            .user_agent(concat!("pg-agents/", env!("CARGO_PKG_VERSION")));
        // A proxy can't reach this machine's own servers, such as a local model or the scripted one.
        let http = if is_own_server(name, &base) { http.no_proxy() } else { http };
        // Loading the system's certificates takes time and memory, and a plain server needs none.
        let http = if base.scheme() == "http" { http.tls_certs_only([]) } else { http };
        Ok(Provider {
            name: name.to_owned(),
            in_flight: Arc::new(Semaphore::new(settings.max_in_flight.map_or(64, u32::from) as usize)),
            waiting_for_slot: Line::default(),
            silence_timeout: seconds(settings.silence_timeout_seconds, 600),
            has_own_silence_timeout: settings.silence_timeout_seconds.is_some(),
            max_retries,
            cache_wait: Duration::from_secs(settings.cache_wait_seconds.unwrap_or(10).into()),
            limiter: Limiter::new(name, controller, pause_changed),
            key_source,
            credentials,
            endpoints: Api::ALL.map(|api| endpoint(api, api.path())).into(),
            embeddings_endpoint: endpoint(Api::Chat, wire::embeddings::PATH),
            http: http.build()?,
        })
    }

    /// Waits for one of the slots for calls in flight.
    pub async fn acquire_slot(&self, rank: Rank) -> Option<OwnedSemaphorePermit> {
        self.waiting_for_slot.in_turn(rank, || self.in_flight.clone().acquire_owned()).await.ok()
    }

    /// `under` is added to the API's path. `headers` are those of the client's that are passed on.
    pub fn post(&self, api: Api, under: Option<&str>, headers: &HeaderMap, body: Bytes) -> RequestBuilder {
        let mut url = self.endpoints[api as usize].clone();
        if let Some(under) = under {
            url.set_path(&format!("{}/{under}", url.path()));
        }
        self.post_to(url, api, headers.clone(), body)
    }

    pub fn post_embeddings(&self, body: Bytes) -> RequestBuilder {
        self.post_to(self.embeddings_endpoint.clone(), Api::Chat, HeaderMap::new(), body)
    }

    fn post_to(&self, url: Url, api: Api, mut headers: HeaderMap, body: Bytes) -> RequestBuilder {
        headers.insert("content-type", HeaderValue::from_static("application/json"));
        self.request(Method::POST, api, url, headers).body(body)
    }

    /// The address of `path` under the base URL that `api` is served from.
    pub(crate) fn url_of(&self, api: Api, path: &[&str]) -> Url {
        let mut url = self.endpoints[api as usize].clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            api.path().matches('/').for_each(|_| _ = segments.pop());
            segments.extend(path);
        }
        url
    }

    /// A request with this provider's credentials.
    pub(crate) fn request(
        &self,
        method: Method,
        api: Api,
        url: Url,
        mut headers: HeaderMap,
    ) -> RequestBuilder {
        if api == Api::Messages {
            headers.entry("anthropic-version").or_insert(HeaderValue::from_static(ANTHROPIC_VERSION));
        }
        self.credentials.add_to(api, &mut headers);
        self.http.request(method, url).headers(headers)
    }

    pub fn redact(&self, text: &str) -> String {
        self.credentials.redact(text)
    }

    /// For how long it may send nothing, in a call with this cap on its output.
    pub fn silence_timeout(&self, cap: u64) -> Duration {
        match self.has_own_silence_timeout {
            true => self.silence_timeout,
            false => self.silence_timeout.max(Duration::from_secs(cap / SLOWEST_TOKENS_PER_SECOND)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_reply_may_be_silent_for_longer_unless_the_timeout_is_set() {
        let _ = Arc::unwrap_or_clone(runtime::link::tls::provider()).install_default();
        for (given, cap, seconds) in [(0, 4_096, 600), (0, 32_000, 1_600), (5, 32_000, 5)] {
            let settings = ProviderSettings {
                base_url: Some("http://localhost:1/v1".into()),
                silence_timeout_seconds: NonZeroU64::new(given),
                ..ProviderSettings::default()
            };
            let provider = Provider::new("local", settings, Arc::default()).expect("a provider");
            assert_eq!(provider.silence_timeout(cap).as_secs(), seconds);
        }
    }
}
