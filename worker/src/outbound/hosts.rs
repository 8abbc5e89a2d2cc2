//! Lists of hosts. `HOST` allows any port, and `*.HOST` the names under it.

use url::{Host, Url};

#[derive(Clone, Debug, Default)]
pub struct Hosts(Vec<Pattern>);

#[derive(Clone, Debug)]
struct Pattern {
    host: Host,
    is_for_subdomains: bool,
    port: Option<u16>,
}

impl Pattern {
    fn parse(text: &str) -> Option<Pattern> {
        let (name, port) = match text.rsplit_once(':').filter(|(_, port)| !port.ends_with(']')) {
            Some((name, port)) => (name, Some(port.parse().ok()?)),
            None => (text, None),
        };
        let bare = name.strip_prefix("*.");
        let host = Some(bare.unwrap_or(name)).filter(|host| !host.contains('*'))?;
        Some(Pattern { host: Host::parse(host).ok()?, is_for_subdomains: bare.is_some(), port })
    }

    fn allows(&self, host: &Host, port: u16) -> bool {
        self.port.is_none_or(|allowed| allowed == port)
            && match (host, &self.host) {
                (Host::Domain(name), Host::Domain(parent)) if self.is_for_subdomains => {
                    name.strip_suffix(parent).is_some_and(|start| start.ends_with('.'))
                }
                _ => !self.is_for_subdomains && *host == self.host,
            }
    }
}

pub(super) fn check(text: &str) -> Result<String, String> {
    Hosts::parse(&[text.to_owned()]).map(|_| text.to_owned())
}

impl Hosts {
    pub fn parse(patterns: &[String]) -> Result<Hosts, String> {
        let parse = |text: &String| {
            Pattern::parse(text)
                .ok_or_else(|| format!("{text:?} is not a host; write example.com or example.com:8080"))
        };
        patterns.iter().map(parse).collect::<Result<_, _>>().map(Hosts)
    }

    pub fn allows(&self, host: &str, port: u16) -> bool {
        Host::parse(host).is_ok_and(|host| self.0.iter().any(|pattern| pattern.allows(&host, port)))
    }

    pub fn allows_url(&self, url: &Url) -> bool {
        ["http", "https"].contains(&url.scheme())
            && url
                .host_str()
                .zip(url.port_or_known_default())
                .is_some_and(|(host, port)| self.allows(host, port))
    }

    /// Refuses with words for the owner or the model.
    pub fn require(&self, url: &Url) -> Result<(), String> {
        let (host, port) =
            (url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or_default());
        self.allows_url(url).then_some(()).ok_or_else(|| {
            format!("the host {host} is not allowed. The operator allows it with --allow-host {host}:{port}.")
        })
    }
}
