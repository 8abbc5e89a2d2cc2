//! Choosing a local model, downloading it from Hugging Face, and converting it for llama.cpp.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use base::cache::short_hash;
use client::terminal::Stream;

use super::children::Children;
use super::folder::Folder;
use super::installer::Installer;
use super::llama_install;

#[derive(Debug, PartialEq)]
pub struct Published {
    name: &'static str,
    repository: &'static str,
    size: &'static str,
    format: Format,
    /// Each with its SHA-256.
    files: &'static [(&'static str, &'static str)],
}

#[derive(Debug, PartialEq)]
enum Format {
    Gguf,
    /// It is converted to 8 bits a weight, and then to 4 if `quantize`.
    Safetensors {
        quantize: bool,
    },
}

/// Openly licensed, calls tools, answers without first thinking at length, and fits a laptop's memory.
const DEFAULT: Published = Published {
    name: "qwen3-4b-instruct",
    repository: "unsloth/Qwen3-4B-Instruct-2507-GGUF",
    size: "2.5 GB",
    format: Format::Gguf,
    files: &[(
        "Qwen3-4B-Instruct-2507-Q4_K_M.gguf",
        "3605803b982cb64aead44f6c1b2ae36e3acdb41d8e46c8a94c6533bc4c67e597",
    )],
};

/// It calls tools too, but is a larger download and has to be converted.
const FALLBACK: Published = Published {
    name: "smollm3-3b",
    repository: "HuggingFaceTB/SmolLM3-3B",
    size: "6.2 GB, and 1.8 GB once converted",
    format: Format::Safetensors { quantize: true },
    files: &[
        ("config.json", "c72b1031274ff4626e434d0019e88e95a767460135db9ee492eb80652b786af1"),
        ("tokenizer.json", "7b6a500b662a34eb3f0374db856ba4ad7de4c81040571d78dc0d357238930005"),
        (
            "model-00001-of-00002.safetensors",
            "e5eed4113a925264c33e3cdf76cd9f547c06a207ef2270914a7274a2bf685ffd",
        ),
        (
            "model-00002-of-00002.safetensors",
            "6c3ad90646457295723e4da5ee8afac47006e20407b122df5174693dd8d68a43",
        ),
    ],
};

/// For tests. It is often wrong, so it is used only if it is named.
const TINY: Published = Published {
    name: "smollm2-135m-instruct",
    repository: "HuggingFaceTB/SmolLM2-135M-Instruct",
    size: "270 MB",
    format: Format::Safetensors { quantize: false },
    files: &[
        ("config.json", "8eb740e8bbe4cff95ea7b4588d17a2432deb16e8075bc5828ff7ba9be94d982a"),
        ("tokenizer.json", "9ca9acddb6525a194ec8ac7a87f24fbba7232a9a15ffa1af0c1224fcd888e47c"),
        ("tokenizer_config.json", "4ec77d44f62efeb38d7e044a1db318f6a939438425312dfa333b8382dbad98df"),
        ("model.safetensors", "5af571cbf074e6d21a03528d2330792e532ca608f24ac70a143f6b369968ab8c"),
    ],
};

const GGUF_PACKAGE: &str = "gguf==0.19.0";

#[derive(Clone, Debug)]
pub enum Choice {
    Download(&'static Published),
    File(PathBuf),
}

impl Choice {
    pub fn parse(text: &str) -> anyhow::Result<Choice> {
        let all = [&DEFAULT, &FALLBACK, &TINY];
        match all.into_iter().find(|model| model.name == text) {
            Some(model) => Ok(Choice::Download(model)),
            None if Path::new(text).is_file() => Ok(Choice::File(text.into())),
            None => {
                bail!("give {} or the path of a GGUF file", all.map(|model| model.name).join(", "))
            }
        }
    }
}

pub struct LocalModel {
    pub name: String,
    pub file: PathBuf,
    pub llama_server: PathBuf,
}

pub async fn obtain(
    choice: Option<&Choice>,
    folder: &Folder,
    children: &mut Children,
) -> anyhow::Result<LocalModel> {
    let failure = |what: &str| {
        format!(
            "could not install {what}. With OPENAI_API_KEY or ANTHROPIC_API_KEY set, no local model is needed"
        )
    };
    let installer = &mut Installer::new(folder.join("install.log"), children)?;
    // The tiny model is fast enough on any build, so it never waits for a compiler.
    let is_tiny = matches!(choice, Some(Choice::Download(model)) if **model == TINY);
    let llama = llama_install::install(installer, is_tiny).await.with_context(|| failure("llama.cpp"))?;
    let mut install =
        async |model: &Published| model.install(installer, &llama).await.with_context(|| failure(model.name));
    let file = match choice {
        Some(Choice::File(path)) => path.clone(),
        Some(Choice::Download(model)) => install(model).await?,
        None => match install(&DEFAULT).await {
            Ok(path) => path,
            Err(error) => {
                let (default, cause) = (DEFAULT.name, error.root_cause());
                Stream::Err.say(format!(
                    "{default} could not be downloaded: {cause}. Using {} instead.",
                    FALLBACK.name
                ));
                install(&FALLBACK).await?
            }
        },
    };
    let name = file.file_stem().context("the model's file has no name")?.to_string_lossy().into_owned();
    Ok(LocalModel { name, file, llama_server: llama.join("llama-server") })
}

impl Published {
    /// Returns the path of its GGUF file. `llama` is the folder of llama.cpp's programs.
    async fn install(&self, installer: &mut Installer<'_>, llama: &Path) -> anyhow::Result<PathBuf> {
        let Published { name, repository, size, .. } = self;
        let models = installer.cache.join("models");
        let [model, parts, lock] =
            ["gguf", "parts", "lock"].map(|ending| models.join(format!("{name}.{ending}")));
        let hub = std::env::var("HF_ENDPOINT").ok().filter(|url| !url.is_empty());
        let hub = hub.as_deref().unwrap_or("https://huggingface.co");
        let make = async |installer: &mut Installer<'_>| {
            Stream::Err
                .say(format!("Downloading {repository} ({size}; Apache-2.0) into {}", models.display()));
            fs::create_dir_all(&parts)?;
            for (file, sha256) in self.files {
                let url = format!("{hub}/{repository}/resolve/main/{file}");
                installer.download(&url, &parts.join(file), sha256).await?;
            }
            let made = match self.format {
                Format::Gguf => self.files[0].0,
                Format::Safetensors { quantize } => convert(installer, &parts, llama, quantize).await?,
            };
            fs::rename(parts.join(made), &model)?;
            Ok(fs::remove_dir_all(&parts)?)
        };
        installer.once(&lock, &model, make).await?;
        Ok(model)
    }
}

/// Converts the safetensors in `parts`, and returns the name of the GGUF file that it made there.
async fn convert(
    installer: &mut Installer<'_>,
    parts: &Path,
    llama: &Path,
    quantize: bool,
) -> anyhow::Result<&'static str> {
    Stream::Err.say("Converting it for llama.cpp");
    let name = format!("gguf-{}", short_hash(GGUF_PACKAGE));
    let venv =
        installer.tool(&name, async |installer, prefix| installer.venv(prefix, GGUF_PACKAGE).await).await?;
    // It is Python because llama.cpp's library for writing GGUF files is.
    fs::write(parts.join("convert_smollm.py"), include_str!("convert_smollm.py"))?;
    fs::write(parts.join("smollm3.jinja"), include_str!("smollm3.jinja"))?;
    installer.run(parts, venv.join("python"), "convert_smollm.py . 8-bit.gguf", &[]).await?;
    if !quantize {
        return Ok("8-bit.gguf");
    }
    let flags = "--allow-requantize 8-bit.gguf 4-bit.gguf Q4_0";
    installer.run(parts, llama.join("llama-quantize"), flags, &[]).await?;
    Ok("4-bit.gguf")
}
