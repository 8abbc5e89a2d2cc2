//! Where a working folder usually keeps credentials.

use std::fs;
use std::path::Path;

use super::gitignore::is_gits_own;

/// The ends of the paths where tools keep logins.
#[rustfmt::skip]
const LOGIN_FILES: &[&str] = &[
    ".envrc", ".flaskenv", ".dev.vars", ".secrets", ".netrc", "_netrc", ".htpasswd", ".git-credentials", ".git/credentials",
    ".npmrc", ".pypirc", ".cargo/credentials", ".gem/credentials", ".bundle/config", ".m2/settings.xml",
    ".composer/auth.json", ".pgpass", ".pg_service.conf", ".my.cnf", ".mylogin.cnf", ".aws/credentials", ".boto", ".s3cfg",
    ".dockercfg", ".docker/config.json", ".kube/config", "kubeconfig", ".terraformrc", ".vault-token", "gh/hosts.yml",
    "application_default_credentials.json", "credentials.tfrc.json", "master.key", "id_rsa", "id_dsa", "id_ecdsa", "id_ed25519",
];
const SECRET_EXTENSIONS: &[&str] =
    &["p12", "pfx", "jks", "keystore", "ppk", "kubeconfig", "tfstate", "tfvars"];
/// Settings in these formats are secret if their name says so. Source code such as `secrets.py` is not.
const DATA_EXTENSIONS: &[&str] = &["json", "yaml", "yml", "toml", "ini", "properties"];
const SECRET_WORDS: &[&str] = &["secret", "secrets", "credentials", "client_secret"];
const EXAMPLE_WORDS: &[&str] = &["example", "sample", "template", "dist"];
const KEY_EXTENSIONS: &[&str] = &["pem", "key", "p8", "asc", "json"];
/// A key with its chain of certificates is smaller.
const MAX_KEY_FILE_BYTES: u64 = 32 * 1024;
/// The sections of a git configuration that describe the repository. Any other, such as `http`, `credential`, `url`
/// or a tool's own, may hold a token.
const SAFE_SECTIONS: [&str; 7] = ["core", "extensions", "index", "remote", "branch", "submodule", "user"];
const UNSAFE_KEYS: [&str; 4] = ["sshcommand", "askpass", "gitproxy", "proxy"];

fn name_of(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

pub fn has_secret_name(path: &Path) -> bool {
    let name = name_of(path).to_lowercase();
    let name = [".bak", ".backup", ".old", ".orig", "~"]
        .iter()
        .find_map(|it| name.strip_suffix(it))
        .unwrap_or(&name);
    let (stem, extension) = name.rsplit_once('.').unwrap_or((name, ""));
    let is_env =
        extension == "env" || name.strip_prefix(".env").is_some_and(|rest| rest.starts_with(['.', '-', '_']));
    let is_secret_data =
        DATA_EXTENSIONS.contains(&extension) && stem.split('.').any(|word| SECRET_WORDS.contains(&word));
    let is_example = name.split(['.', '-', '_']).any(|word| EXAMPLE_WORDS.contains(&word));
    // A branch may have any name.
    let is_candidate = !is_example && !is_gits_own(path);
    is_candidate && (is_env || is_secret_data || SECRET_EXTENSIONS.contains(&extension))
        || LOGIN_FILES.iter().any(|end| path.with_file_name(name).ends_with(end))
}

/// Whether the file at this path of a local folder has a secret's name, or holds a private key or Yarn's login.
pub fn is_secret(folder: &Path, path: &Path) -> bool {
    let file = folder.join(path);
    let text = || {
        let is_small = file.symlink_metadata().is_ok_and(|it| it.is_file() && it.len() <= MAX_KEY_FILE_BYTES);
        (is_small && !is_gits_own(path)).then(|| fs::read_to_string(&file).ok()).flatten().unwrap_or_default()
    };
    let may_be_key = path.extension().is_none_or(|it| KEY_EXTENSIONS.iter().any(|known| it == *known));
    has_secret_name(path)
        || may_be_key && has_private_key(&text())
        // Most have no login, and Yarn does not run without them.
        || name_of(path).starts_with(".yarnrc") && text().to_lowercase().contains("auth")
}

/// In PEM, or in JSON, as a service account's is.
fn has_private_key(text: &str) -> bool {
    text.match_indices("-----BEGIN ").any(|(at, _)| {
        let label = text[at..].split("-----").nth(1).unwrap_or_default();
        label.contains("PRIVATE KEY")
            && (at == 0 || text[..at].ends_with('\n') || text.contains("\"private_key\""))
    })
}

/// A submodule's, a worktree's and a bare repository's too, and a backup such as `config.bak`, but not a branch that is named `config`.
pub fn is_git_config(path: &Path) -> bool {
    let mut inside = path.iter().skip_while(|name| !name.as_encoded_bytes().ends_with(b".git"));
    let is_backup =
        name_of(path).starts_with("config") && path.parent().is_some_and(|it| it.ends_with(".git"));
    (is_backup || ["config", "config.worktree"].contains(&name_of(path)))
        && inside.next().is_some()
        && inside.all(|name| name != "refs")
}

/// The file without its credentials, if it is one of git's and has any.
pub fn redacted(path: &Path, content: &[u8]) -> Option<Vec<u8>> {
    // `git pull URL` writes its URL into the logs.
    let has_urls = is_gits_own(path) && path.iter().any(|name| name == "logs" || name == "FETCH_HEAD");
    if !has_urls && !is_git_config(path) {
        return None;
    }
    let text = String::from_utf8_lossy(content);
    let safe =
        if is_git_config(path) { without_logins(&safe_settings(&text)) } else { without_logins(&text) };
    (safe != text).then(|| safe.into_bytes())
}

/// Comments go too, since an old URL is often kept in one.
fn safe_settings(config: &str) -> String {
    let (mut safe, mut is_safe_section) = (String::new(), false);
    let joined = config.trim_start_matches('\u{feff}').replace("\\\r\n", "").replace("\\\n", "");
    let first_word = |text: &str| {
        text.split(|it: char| !it.is_ascii_alphanumeric() && it != '-')
            .next()
            .unwrap_or_default()
            .to_lowercase()
    };
    for line in joined.split_inclusive('\n') {
        let mut setting = line.trim_start();
        if let Some(header) = setting.strip_prefix('[') {
            is_safe_section = SAFE_SECTIONS.contains(&&*first_word(header));
            setting = header.split_once(']').unwrap_or_default().1.trim_start();
        }
        if is_safe_section
            && !line.trim_start().starts_with(['#', ';'])
            && !UNSAFE_KEYS.contains(&&*first_word(setting))
        {
            safe += line;
        }
    }
    safe
}

/// Takes the login and the query out of each URL. An SSH user's name is no secret.
fn without_logins(text: &str) -> String {
    let mut parts = text.split("://");
    let mut safe = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let (url, rest) =
            part.split_at(part.find(|it: char| it.is_whitespace() || it == '"').unwrap_or(part.len()));
        let url = match url.rsplit_once('@') {
            Some((login, _)) if !login.contains(':') && (safe.ends_with("ssh") || login.contains('/')) => url,
            Some((_, address)) => address,
            None => url,
        };
        safe.extend(["://", url.split('?').next().unwrap_or_default(), rest]);
    }
    safe
}
