//! Reads folders of `manifest.yaml` or `BUILD.bazel`, `issues/*.yaml` and `code/`. The extension checks what the issues say.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use serde_json::{Value, json};

use super::bazel::{self, Specimen};

pub const SPLITS: [&str; 3] = ["train", "valid", "test"];
const MANIFEST: &str = "manifest.yaml";
const BUILD: &str = "BUILD.bazel";
/// The newer format gives this extension to the files that Bazel would take for its own.
const ESCAPE_EXTENSION: &str = "specimen";

pub struct Snapshot {
    pub split: String,
    pub code: PathBuf,
    pub code_hash: String,
    /// How many lines each file has.
    pub files: BTreeMap<String, u64>,
    /// The files that critics see under another name.
    pub renamed: BTreeMap<String, String>,
    pub issues: Vec<Issue>,
}

#[derive(Debug, serde::Serialize)]
pub struct Issue {
    id: String,
    file: String,
    content: Value,
}

/// The snapshots at or under `top`, by slug. Unless `BUILD.bazel` gives it, a slug is the last two names of a
/// snapshot's path, so that it is the same whichever of its parents is imported.
pub fn find(top: &Path) -> anyhow::Result<BTreeMap<String, PathBuf>> {
    let mut found = BTreeMap::new();
    let mut folders = vec![top.to_owned()];
    while let Some(folder) = folders.pop() {
        let inside = entries(&folder)?;
        let has = |name: &str| folder.join(name).exists();
        let specimen = read_build(&folder);
        // One whose manifest is missing or broken must be refused, and not passed over.
        let is_snapshot =
            has(MANIFEST) || !matches!(specimen, Ok(None)) || has("issues") && (has("code") || has(BUILD));
        if is_snapshot {
            let whole = folder.canonicalize()?;
            let names: Vec<_> = whole.iter().skip(1).map(|name| name.to_string_lossy()).collect();
            let given = specimen.ok().flatten().and_then(|specimen| specimen.slug);
            let slug = given.unwrap_or_else(|| names[names.len().saturating_sub(2)..].join("/"));
            if let Some(other) = found.insert(slug.clone(), folder.clone()) {
                bail!(
                    "{} and {} would both be the snapshot {slug}. Rename one.",
                    other.display(),
                    folder.display()
                );
            }
        } else {
            folders.extend(inside.into_iter().filter(|path| is_folder(path) && !is_hidden(path)));
        }
    }
    Ok(found)
}

/// `None` for a snapshot whose code is kept elsewhere.
pub fn read(folder: &Path) -> anyhow::Result<Option<Snapshot>> {
    let specimen = read_build(folder)?;
    let (path, manifest) = match &specimen {
        Some(specimen) => (folder.join(BUILD), manifest_of(folder, specimen)?),
        None if folder.join(BUILD).exists() && !folder.join(MANIFEST).exists() => {
            bail!(
                "{} has no call of specimen_targets. Add one, or a {MANIFEST}.",
                folder.join(BUILD).display()
            )
        }
        None => (folder.join(MANIFEST), read_yaml(&folder.join(MANIFEST))?),
    };
    let (split, code) = parse_manifest(folder, &manifest).with_context(|| path.display().to_string())?;
    let Some(code) = code else { return Ok(None) };
    let paths = paths_by_name(&code, specimen.is_some())?;
    let (code_hash, files) = hash_code(&code, &paths)?;
    let text = |path: &PathBuf| path.to_string_lossy().into_owned();
    let renamed = paths
        .iter()
        .filter(|(name, path)| name != path)
        .map(|(name, path)| (text(path), text(name)))
        .collect();
    Ok(Some(Snapshot {
        split,
        code,
        code_hash,
        files,
        renamed,
        issues: read_issues(&folder.join("issues"))?,
    }))
}

fn read_build(folder: &Path) -> anyhow::Result<Option<Specimen>> {
    let path = folder.join(BUILD);
    if !path.is_file() {
        return Ok(None);
    }
    let parse = || bazel::parse(&String::from_utf8_lossy(&fs::read(&path)?));
    parse().with_context(|| path.display().to_string())
}

/// What the call says, as a manifest. A manifest beside it may add to that, but a second split could leak held-out code.
fn manifest_of(folder: &Path, specimen: &Specimen) -> anyhow::Result<Value> {
    let path = folder.join(MANIFEST);
    let mut manifest = if path.exists() { read_yaml(&path)? } else { json!({}) };
    let fields = manifest.as_object_mut().with_context(|| format!("{} is not a mapping", path.display()))?;
    if let Some(split) = &specimen.split {
        let other = fields.entry("split").or_insert_with(|| json!(split));
        ensure!(
            other.as_str() == Some(split.as_str()),
            "{}: split is {split:?}, but it is {other} in {MANIFEST}. Keep one.",
            folder.join(BUILD).display()
        );
    }
    if specimen.is_external {
        fields.entry("source").or_insert_with(|| json!({"vcs": "git"}));
    }
    Ok(manifest)
}

fn parse_manifest(folder: &Path, manifest: &Value) -> anyhow::Result<(String, Option<PathBuf>)> {
    let mut keys =
        manifest.as_object().context("it is not a mapping. Write at least `split: train`.")?.keys();
    if let Some(key) = keys.find(|key| !["source", "split", "bundle"].contains(&key.as_str())) {
        bail!("it has the unknown key {key:?}. The valid ones are: bundle, source, split.");
    }
    let split = manifest["split"].as_str().filter(|split| SPLITS.contains(split));
    let split =
        split.with_context(|| format!("split is {}. Write train, valid or test.", manifest["split"]))?;
    let source = &manifest["source"];
    ensure!(
        source.is_null() || source.is_object(),
        "source is not a mapping. Write `source: {{vcs: local}}`."
    );
    let code = folder.join(match &source["root"] {
        Value::Null => "code",
        root => root.as_str().context("source.root is not a path. Write `root: code`.")?,
    });
    match &source["vcs"] {
        vcs if (vcs == "git" || vcs == "github") && !code.exists() => return Ok((split.to_owned(), None)),
        vcs if vcs.is_null() || ["local", "git", "github"].iter().any(|known| vcs == known) => {}
        vcs => bail!("source.vcs is {vcs}. Write local, git or github."),
    }
    ensure!(code.is_dir(), "source.root: there is no folder {}. Put the code there.", code.display());
    let (folder, code) = (folder.canonicalize()?, code.canonicalize()?);
    ensure!(
        code.starts_with(&folder) && code != folder && !code.starts_with(folder.join("issues")),
        "source.root must be a folder beside issues/, since critics read all of it. Write `root: code`."
    );
    ensure!(
        !code.join(".git").exists(),
        "source.root holds .git, whose history could show critics the fixes. Export the code with `git archive`."
    );
    Ok((split.to_owned(), Some(code)))
}

fn read_issues(folder: &Path) -> anyhow::Result<Vec<Issue>> {
    let mut issues = BTreeMap::new();
    // Git keeps no empty folder, and clean code is a fair example.
    for path in if folder.exists() { walk(folder)? } else { Vec::new() } {
        if is_hidden(&path) || path.extension().is_none_or(|it| it != "yaml" && it != "yml") {
            continue;
        }
        let id = path.strip_prefix(folder)?.with_extension("").to_string_lossy().into_owned();
        let issue = Issue { id: id.clone(), file: path.display().to_string(), content: read_yaml(&path)? };
        if let Some(other) = issues.insert(id, issue) {
            bail!("{} and {} would be the same issue. Rename one.", other.file, path.display());
        }
    }
    Ok(issues.into_values().collect())
}

fn read_yaml(path: &Path) -> anyhow::Result<Value> {
    let parse = || {
        let text = String::from_utf8(fs::read(path)?).context("it is not UTF-8")?;
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        let options = serde_saphyr::options! { strict_booleans: true, with_snippet: false };
        let value: Value = serde_saphyr::from_str_with_options(&text, options)?;
        ensure!(!has_nul(&value), "it has a NUL character, which Postgres cannot store");
        Ok(value)
    };
    parse().with_context(|| path.display().to_string())
}

fn has_nul(value: &Value) -> bool {
    match value {
        Value::String(text) => text.contains('\0'),
        Value::Array(items) => items.iter().any(has_nul),
        Value::Object(fields) => fields.iter().any(|(key, value)| key.contains('\0') || has_nul(value)),
        _ => false,
    }
}

/// Maps the name that critics see to the path under `code`.
fn paths_by_name(code: &Path, has_escaped_names: bool) -> anyhow::Result<BTreeMap<PathBuf, PathBuf>> {
    let mut paths = BTreeMap::new();
    for whole in walk(code)? {
        let path = whole.strip_prefix(code)?.to_owned();
        let is_escaped = has_escaped_names
            && path.extension().is_some_and(|it| it == ESCAPE_EXTENSION)
            && whole.symlink_metadata()?.is_file();
        let name = if is_escaped { path.with_extension("") } else { path.clone() };
        ensure!(
            !is_escaped || code.join(&name).symlink_metadata().is_err(),
            "{} would take the place of {}. Remove one.",
            whole.display(),
            name.display()
        );
        paths.insert(name, path);
    }
    Ok(paths)
}

/// Hashes the code, and counts the lines of each file.
fn hash_code(
    code: &Path,
    paths: &BTreeMap<PathBuf, PathBuf>,
) -> anyhow::Result<(String, BTreeMap<String, u64>)> {
    let (mut whole, mut files) = (blake3::Hasher::new(), BTreeMap::new());
    for (name, path) in paths {
        let path = code.join(path);
        let metadata = path.symlink_metadata()?;
        let mut content = blake3::Hasher::new();
        if metadata.is_symlink() {
            content.update(b"l").update(path.read_link()?.as_os_str().as_bytes());
        } else if metadata.is_file() {
            content.update(if metadata.permissions().mode() & 0o100 == 0 { b"f" } else { b"x" });
            let lines = count_lines(&path, &mut content).with_context(|| path.display().to_string())?;
            files.insert(name.to_string_lossy().into_owned(), lines);
        }
        whole.update(name.as_os_str().as_bytes()).update(b"\0").update(content.finalize().as_bytes());
    }
    Ok((whole.finalize().to_string(), files))
}

fn count_lines(path: &Path, hasher: &mut blake3::Hasher) -> std::io::Result<u64> {
    let mut file = BufReader::new(File::open(path)?);
    let (mut newlines, mut last) = (0, b'\n');
    while let bytes @ [.., end] = file.fill_buf()? {
        hasher.update(bytes);
        newlines += bytes.iter().filter(|&&byte| byte == b'\n').count() as u64;
        last = *end;
        let length = bytes.len();
        file.consume(length);
    }
    Ok(newlines + u64::from(last != b'\n'))
}

/// All but the folders under `top`, in a fixed order. It follows no link.
fn walk(top: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let (mut found, mut folders) = (Vec::new(), vec![top.to_owned()]);
    while let Some(folder) = folders.pop() {
        for path in entries(&folder)? {
            if is_folder(&path) { &mut folders } else { &mut found }.push(path);
        }
    }
    found.sort();
    Ok(found)
}

fn entries(folder: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let list = || fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<_>>();
    list().with_context(|| format!("could not read the folder {}", folder.display()))
}

fn is_folder(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|it| it.is_dir())
}

fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_bytes().starts_with(b"."))
}
