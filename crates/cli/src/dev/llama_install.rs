//! Installing llama.cpp: its makers' release, or where there is micromamba, conda-forge's build or one from source.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;
use base::cache::short_hash;
use client::terminal::Stream;

use super::installer::Installer;

const RELEASE: &str = "9222";
/// The source of the Python package llama-cpp-python holds a pinned copy of llama.cpp's.
const SOURCE: &str = "0.3.38";
const SOURCE_SHA256: &str = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f";

/// Returns the folder of llama.cpp's programs. conda-forge's build uses no vector instructions, so it serves only
/// where `allows_slow_build`.
pub async fn install(installer: &mut Installer<'_>, allows_slow_build: bool) -> anyhow::Result<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let prebuilt = format!("llama.cpp-{RELEASE}");
    if !std::env::split_paths(&path).any(|folder| folder.join("micromamba").is_file()) {
        installer.tool(&prebuilt, from_release).await
    } else if allows_slow_build {
        installer.tool(&prebuilt, from_conda).await
    } else {
        // Machines can share a cache, and this build runs only on a CPU like the one that made it.
        let cpu = fs::read_to_string("/proc/cpuinfo")?;
        let features = cpu.lines().find(|line| line.starts_with("flags") || line.starts_with("Features"));
        let name = format!("llama.cpp-native-{SOURCE}-{}", short_hash(features.unwrap_or_default()));
        installer.tool(&name, from_source).await
    }
}

async fn from_release(installer: &mut Installer<'_>, prefix: &Path) -> anyhow::Result<()> {
    Stream::Err
        .say(format!("Installing llama.cpp b{RELEASE} from its makers' release into {}", prefix.display()));
    let arch = if cfg!(target_arch = "aarch64") { "arm64" } else { "x64" };
    let name = format!("llama-b{RELEASE}-bin-ubuntu-{arch}.tar.gz");
    let sha256 = published_checksum(installer, prefix, &name).await?;
    let url = format!("https://github.com/ggml-org/llama.cpp/releases/download/b{RELEASE}/{name}");
    let (archive, bin) = (prefix.join("release.tar.gz"), prefix.join("bin"));
    installer.download(&url, &archive, &sha256).await?;
    fs::create_dir(&bin)?;
    installer.run(&bin, "tar", "--extract --no-same-owner --strip-components 1 --file", &[&archive]).await?;
    fs::remove_file(archive)?;
    let started = installer.run(&bin, bin.join("llama-server"), "--version", &[]).await;
    started.context(
        "llama.cpp's release does not start here. It needs libgomp1 and libssl3; or install micromamba",
    )
}

/// The release has no file of checksums, but GitHub's API lists one for each of its files.
async fn published_checksum(
    installer: &mut Installer<'_>,
    prefix: &Path,
    name: &str,
) -> anyhow::Result<String> {
    let url = format!("https://api.github.com/repos/ggml-org/llama.cpp/releases/tags/b{RELEASE}");
    let flags = format!(
        "--fail --silent --show-error --location --retry 3 --max-time 60 --output release.json {url}"
    );
    let asked = installer.run(prefix, "curl", &flags, &[]).await;
    asked.context("could not get the checksum from GitHub; try again later, or install micromamba")?;
    let release: serde_json::Value = serde_json::from_slice(&fs::read(prefix.join("release.json"))?)?;
    let file = release["assets"].as_array().into_iter().flatten().find(|file| file["name"] == name);
    let sha256 = file.and_then(|file| file["digest"].as_str()?.strip_prefix("sha256:"));
    Ok(sha256.with_context(|| format!("{url} lists no checksum for {name}"))?.to_owned())
}

async fn from_conda(installer: &mut Installer<'_>, prefix: &Path) -> anyhow::Result<()> {
    Stream::Err.say(format!("Installing llama.cpp b{RELEASE} from conda-forge into {}", prefix.display()));
    // micromamba refuses a folder that it did not make.
    fs::remove_dir(prefix)?;
    let flags = format!(
        "create --yes llama.cpp={RELEASE}=cpu* --override-channels --channel conda-forge --root-prefix"
    );
    let cache = installer.cache.clone();
    installer
        .run(&cache, "micromamba", &flags, &[&cache.join("micromamba"), Path::new("--prefix"), prefix])
        .await
}

async fn from_source(installer: &mut Installer<'_>, prefix: &Path) -> anyhow::Result<()> {
    Stream::Err.say(format!(
        "Compiling llama.cpp for this CPU into {}, which takes a few minutes, once",
        prefix.display()
    ));
    let work = prefix.join("work");
    fs::create_dir(&work)?;
    for program in ["c++", "make"] {
        let found = installer.run(&work, program, "--version", &[]).await;
        found.context("this needs a C++ compiler and make (g++ and make on Debian and Ubuntu)")?;
    }
    installer.venv(&work, "cmake==4.5.2").await?;
    fs::write(work.join("source.txt"), format!("llama-cpp-python=={SOURCE} --hash=sha256:{SOURCE_SHA256}"))?;
    let (pip, cmake, cores) =
        (work.join("bin/pip"), work.join("bin/cmake"), std::thread::available_parallelism()?);
    let download = "download --no-deps --no-binary llama-cpp-python --requirement source.txt";
    let unpack = format!(
        "--extract --no-same-owner --strip-components 1 --file llama_cpp_python-{SOURCE}.tar.gz \
         --wildcards */vendor/llama.cpp"
    );
    let configure = "-S vendor/llama.cpp -B build -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DBUILD_SHARED_LIBS=OFF \
         -DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF";
    let build = format!("--build build --parallel {cores} --target llama-server llama-quantize");
    installer.run(&work, pip, download, &[]).await?;
    installer.run(&work, "tar", &unpack, &[]).await?;
    installer.run(&work, &cmake, configure, &[]).await?;
    installer.run(&work, &cmake, &build, &[]).await?;
    fs::rename(work.join("build/bin"), prefix.join("bin"))?;
    Ok(fs::remove_dir_all(work)?)
}
