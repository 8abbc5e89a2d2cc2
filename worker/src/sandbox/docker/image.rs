//! Finding an image, and pulling it if it is missing.

use anyhow::{Context, bail};
use bollard::query_parameters::CreateImageOptions;
use futures_util::TryStreamExt;

use super::{explain, status_of};
use crate::sandbox::spec::check_image_name;

/// Images under this name are built from this project. Whatever a registry has under it is not ours.
const OWN_PREFIX: &str = "pg-agents/";

pub struct Image {
    pub id: String,
    /// The entry point, and then the command.
    pub command: Vec<String>,
    pub volumes: Vec<String>,
}

pub async fn find(client: &bollard::Docker, name: &str) -> anyhow::Result<Image> {
    check_image_name(name)?;
    let found = match client.inspect_image(name).await {
        Err(error) if status_of(&error) == Some(404) => {
            pull(client, name).await?;
            client.inspect_image(name).await
        }
        found => found,
    };
    let found = found.map_err(explain)?;
    let config = found.config.unwrap_or_default();
    Ok(Image {
        id: found.id.unwrap_or_else(|| name.to_owned()),
        command: config.entrypoint.into_iter().chain(config.cmd).flatten().collect(),
        volumes: config.volumes.unwrap_or_default(),
    })
}

async fn pull(client: &bollard::Docker, name: &str) -> anyhow::Result<()> {
    let missing = format!("the image {name} is not on the worker's machine");
    if name.split(':').next() == Some("pg-agents/agent") {
        bail!("{missing}; build it there with `make agent-image`");
    } else if name.starts_with(OWN_PREFIX) || name.starts_with("sha256:") {
        bail!("{missing}; build or load it there");
    }
    // With no tag, Docker would pull them all.
    let has_tag = name.rsplit('/').next().is_some_and(|last| last.contains(':'));
    let from_image = Some(if has_tag { name.to_owned() } else { format!("{name}:latest") });
    tracing::info!("pulling the image {name}");
    let progress =
        client.create_image(Some(CreateImageOptions { from_image, ..Default::default() }), None, None);
    let pulled = progress.try_for_each(|_| std::future::ready(Ok(()))).await.map_err(explain);
    pulled.with_context(|| format!("{missing}, and could not be pulled; build it there, or `docker pull` it"))
}
