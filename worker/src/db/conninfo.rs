//! libpq's two forms of connection string. No error quotes the text, since it may hold a password.

use std::collections::BTreeMap;

use anyhow::{Context, bail};

pub type Settings = BTreeMap<String, String>;

/// Each setting that is understood, and the variable that stands in for it.
const KEYS: [(&str, &str); 15] = [
    ("host", "PGHOST"),
    ("port", "PGPORT"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("dbname", "PGDATABASE"),
    ("options", "PGOPTIONS"),
    ("application_name", "PGAPPNAME"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("sslmode", "PGSSLMODE"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
    ("hostaddr", "PGHOSTADDR"),
];

/// Reads `text`, and fills what it leaves out from the variables that `variable` looks up.
pub fn parse(text: &str, variable: impl Fn(&str) -> Option<String>) -> anyhow::Result<Settings> {
    let text = text.trim();
    let mut settings = match text.strip_prefix("postgresql://").or(text.strip_prefix("postgres://")) {
        Some(rest) => parse_url(rest)?,
        None => parse_pairs(text)?,
    };
    if let Some(unknown) = settings.keys().find(|key| KEYS.iter().all(|(known, _)| known != key)) {
        let is_a_word = unknown.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_');
        let name = if is_a_word { unknown } else { "one of them" };
        bail!("of its settings, {name} is not supported; use {}", KEYS.map(|(key, _)| key).join(", "));
    }
    settings.retain(|_, value| !value.is_empty());
    for (key, name) in KEYS {
        if let Some(value) = variable(name).filter(|value| !value.is_empty()) {
            settings.entry(key.to_owned()).or_insert(value);
        }
    }
    Ok(settings)
}

fn parse_url(url: &str) -> anyhow::Result<Settings> {
    let login_end = url[..url.find('/').unwrap_or(url.len())].rfind('@');
    let (login, rest) = login_end.map_or(("", url), |at| (&url[..at], &url[at + 1..]));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (servers, database) = rest.split_once('/').unwrap_or((rest, ""));
    let (hosts, ports): (Vec<_>, Vec<_>) = servers.split(',').map(split_port).unzip();
    let (hosts, ports) = (hosts.join(","), ports.join(","));

    let mut pairs = vec![
        ("user", user),
        ("password", password),
        ("host", &hosts),
        ("port", &ports),
        ("dbname", database),
    ];
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        pairs.push(pair.split_once('=').context("a parameter after the ? has no =")?);
    }
    let decode = |text| {
        let decoded = percent_encoding::percent_decode_str(text).decode_utf8();
        decoded.map(String::from).context("its percent escapes are not UTF-8")
    };
    pairs.into_iter().map(|(key, value)| Ok((decode(key)?, decode(value)?))).collect()
}

fn split_port(server: &str) -> (&str, &str) {
    match server.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        Some((address, port)) => (address, port.trim_start_matches(':')),
        None => server.split_once(':').unwrap_or((server, "")),
    }
}

fn parse_pairs(mut text: &str) -> anyhow::Result<Settings> {
    let mut settings = Settings::new();
    while !text.is_empty() {
        let (key, rest) = text.split_once('=').context("it is neither a URL nor key=value pairs")?;
        let rest = rest.trim_start();
        let is_quoted = rest.starts_with('\'');
        let mut characters = rest[usize::from(is_quoted)..].chars();
        let mut value = String::new();
        loop {
            match characters.next() {
                Some('\\') => value.extend(characters.next()),
                Some('\'') if is_quoted => break,
                Some(character) if is_quoted || !character.is_whitespace() => value.push(character),
                None if is_quoted => bail!("a quoted value has no closing quote"),
                _ => break,
            }
        }
        settings.insert(key.trim().to_owned(), value);
        text = characters.as_str().trim_start();
    }
    Ok(settings)
}

#[cfg(test)]
mod tests {
    use super::parse;

    fn read(text: &str) -> String {
        let settings = parse(text, |name| (name == "PGPORT").then(|| "6432".to_owned())).expect("settings");
        settings.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join("|")
    }

    #[test]
    fn both_forms_are_read_and_variables_fill_only_the_gaps() {
        assert_eq!(read("postgres://a:p%40ss@db/app"), "dbname=app|host=db|password=p@ss|port=6432|user=a");
        assert_eq!(read("postgresql://[::1]:1,b:2?sslmode=require"), "host=::1,b|port=1,2|sslmode=require");
        assert_eq!(read("postgres:///app?host=%2Ftmp"), "dbname=app|host=/tmp|port=6432");
        assert_eq!(read(r"host = db password='it\'s so' port=1"), "host=db|password=it's so|port=1");
    }

    #[test]
    fn an_error_never_quotes_a_password() {
        for text in ["mysql://a:hunter2@db", "mysql://a:hunter2@db?x=1", "password='hunter2"] {
            let error = parse(text, |_| None).expect_err("a refusal");
            assert!(!format!("{error:#}").contains("hunter2"), "{error:#}");
        }
    }
}
