//! Named secrets, each bound by the operator to hosts and owners. They exist only in the worker.

use std::collections::BTreeMap;

use anyhow::{Context, anyhow, bail, ensure};
use base::secret::{Secret, unset_variable};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use reqwest::header::{HeaderName, HeaderValue};
use serde::Deserialize;
use url::Url;

use crate::error::Denied;
use crate::hosts::Hosts;
use crate::permit::Permit;
use crate::redactor::{REDACTED, Redactor};

/// A shorter one would be found, and redacted, in ordinary text.
const MIN_BYTES: usize = REDACTED.len();
/// GitHub asks for this name with an app's token. With other tokens it takes any name, as do GitLab and Gitea.
const GIT_USERNAME: &str = "x-access-token";

/// A `[secrets.NAME]` table of the config file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SecretSettings {
    value: Option<Secret>,
    value_env: Option<String>,
    hosts: Option<Vec<String>>,
    owners: Vec<String>,
    /// The header that carries it as it is. With none of this, `query` and `username`, it is a bearer token.
    header: Option<String>,
    query: Option<String>,
    /// It is this user's password, in basic authentication.
    username: Option<String>,
    /// The same, for git's requests alone.
    git_username: Option<String>,
    /// Its owners may put its value in a sandbox's `env`.
    #[serde(default)]
    expose: bool,
}

pub struct BoundSecret {
    value: Secret,
    hosts: Hosts,
    host_names: Vec<String>,
    owners: Vec<String>,
    /// `None` if it has no hosts. Its value may then be one that no header can hold.
    place: Option<Place>,
    /// For git's requests, if that is another place.
    git_place: Option<Place>,
    is_exposed: bool,
    redactor: Redactor,
}

enum Place {
    Header(HeaderName, HeaderValue),
    Query(String),
}

pub struct Secrets(BTreeMap<String, BoundSecret>);

impl Secrets {
    pub fn new(settings: BTreeMap<String, SecretSettings>) -> anyhow::Result<Secrets> {
        let bind = |(name, settings): (String, SecretSettings)| {
            let bound = BoundSecret::new(settings)
                .with_context(|| format!("the secret {name:?} is set up wrongly"))?;
            anyhow::Ok((name, bound))
        };
        settings.into_iter().map(bind).collect::<Result<_, _>>().map(Secrets)
    }

    /// What Postgres is told: for each owner, the hosts of each secret that has some.
    pub fn hosts_by_owner(&self) -> serde_json::Value {
        let mut owners = serde_json::json!({});
        for (name, bound) in self.0.iter().filter(|(_, bound)| !bound.host_names.is_empty()) {
            for owner in &bound.owners {
                owners[owner][name] = bound.host_names.clone().into();
            }
        }
        owners
    }

    fn own(&self, name: &str, owner: &str) -> Option<&BoundSecret> {
        self.0.get(name).filter(|bound| bound.owners.iter().any(|it| it == owner))
    }

    /// The value itself, for a sandbox's `env`.
    pub fn exposed(&self, name: &str, owner: &str) -> Result<&Secret, Denied> {
        let exposed = self.own(name, owner).filter(|bound| bound.is_exposed).map(|bound| &bound.value);
        exposed.ok_or_else(|| Denied::NotExposed { name: name.into(), owner: owner.into() })
    }

    pub fn get(&self, name: &str, owner: &str, url: &Url) -> Result<(&BoundSecret, Permit), Denied> {
        self.own(name, owner).and_then(|bound| Some((bound, bound.hosts.permit(url).ok()?))).ok_or_else(
            || {
                let (host, port) = (
                    url.host_str().unwrap_or_default().into(),
                    url.port_or_known_default().unwrap_or_default(),
                );
                Denied::Secret { name: name.into(), owner: owner.into(), host, port }
            },
        )
    }
}

impl Place {
    fn header(name: &str, text: &str) -> anyhow::Result<Place> {
        let mut text = HeaderValue::try_from(text).context("its value can't go in a header")?;
        text.set_sensitive(true);
        Ok(Place::Header(name.parse().context("header is not the name of a header")?, text))
    }

    fn fill(&self, request: &mut reqwest::Request, value: &Secret) {
        match self {
            Place::Header(name, value) => _ = request.headers_mut().insert(name, value.clone()),
            Place::Query(name) => {
                // A redirect that keeps the query brings the redacted secret back.
                let url = request.url_mut();
                let (own, others): (Vec<_>, Vec<_>) =
                    url.query_pairs().into_owned().partition(|(key, _)| key == name);
                if !own.is_empty() {
                    url.query_pairs_mut().clear().extend_pairs(others);
                }
                url.query_pairs_mut().append_pair(name, value.expose());
            }
        }
    }
}

impl BoundSecret {
    fn new(settings: SecretSettings) -> anyhow::Result<BoundSecret> {
        let value = match (settings.value, settings.value_env) {
            (Some(value), None) => value,
            (None, Some(name)) => {
                Secret::new(std::env::var(&name).map_err(|_| anyhow!(unset_variable("value", &name)))?.trim())
            }
            _ => bail!("give either value or value_env"),
        };
        ensure!(value.expose().len() >= MIN_BYTES, "its value is shorter than {MIN_BYTES} bytes");
        ensure!(settings.expose || settings.hosts.is_some(), "give its hosts, or set expose = true");
        let host_names = settings.hosts.unwrap_or_default();

        let mut sent = vec![value.clone()];
        let mut basic = |username: &str| {
            ensure!(!username.contains(':'), "a username can't have a colon in it");
            let encoded = STANDARD.encode(format!("{username}:{}", value.expose()));
            sent.push(Secret::new(encoded.trim_end_matches('=')));
            Place::header("authorization", &format!("Basic {encoded}"))
        };
        let mut git_username = settings.git_username.as_deref();
        let place = match (settings.header, settings.query, settings.username) {
            _ if host_names.is_empty() => None,
            (None, None, None) => {
                git_username.get_or_insert(GIT_USERNAME);
                Some(Place::header("authorization", &format!("Bearer {}", value.expose()))?)
            }
            (Some(name), None, None) => Some(Place::header(&name, value.expose())?),
            (None, Some(name), None) => Some(Place::Query(name)),
            (None, None, Some(username)) => Some(basic(&username)?),
            _ => bail!("give only one of header, query and username"),
        };
        let git_place = git_username.map(basic).transpose()?;
        Ok(BoundSecret {
            redactor: Redactor::new(&sent),
            value,
            hosts: Hosts::parse(&host_names)?,
            host_names,
            owners: settings.owners,
            place,
            git_place,
            is_exposed: settings.expose,
        })
    }

    pub fn add_to(&self, request: &mut reqwest::Request) {
        if let Some(place) = &self.place {
            place.fill(request, &self.value);
        }
    }

    /// As `add_to`, but in the way that git servers expect.
    pub fn add_for_git(&self, request: &mut reqwest::Request) {
        match &self.git_place {
            Some(place) => place.fill(request, &self.value),
            None => self.add_to(request),
        }
    }

    pub fn differs_for_git(&self) -> bool {
        self.git_place.is_some()
    }

    pub fn redactor(&self) -> &Redactor {
        &self.redactor
    }

    pub fn redact(&self, text: &str) -> String {
        self.redactor.redact(text)
    }
}
