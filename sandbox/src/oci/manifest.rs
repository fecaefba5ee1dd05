//! The JSON that describes an image, in OCI's form and in Docker's, which differ only in labels.

use std::collections::BTreeMap;
use std::fmt;
use std::io::Read;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::digest::Digest;
use crate::text::printable;

pub const MEDIA_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";

const MAX_DOCUMENT: u64 = 8 << 20;
const MAX_LAYERS: usize = 256;
const MAX_NESTING: usize = 4;

/// An index has `manifests`, and an image's manifest has the other two.
#[derive(Deserialize)]
pub struct Document {
    pub manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

#[derive(Clone, Deserialize)]
pub struct Descriptor {
    pub digest: Digest,
    pub size: u64,
    platform: Option<Platform>,
    pub annotations: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Deserialize)]
struct Platform {
    #[serde(default)]
    os: String,
    #[serde(default)]
    architecture: String,
    variant: Option<String>,
}

#[derive(Deserialize)]
pub struct Config {
    #[serde(flatten)]
    platform: Platform,
    pub config: Option<RunConfig>,
    pub rootfs: RootFs,
}

#[derive(Deserialize)]
pub struct RootFs {
    #[serde(default, deserialize_with = "or_default")]
    pub diff_ids: Vec<Digest>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct RunConfig {
    pub env: Option<Vec<String>>,
    pub user: Option<String>,
    pub working_dir: Option<String>,
    pub entrypoint: Option<Vec<String>>,
    pub cmd: Option<Vec<String>>,
}

/// Go writes an empty list as `null`.
fn or_default<'de, D: serde::Deserializer<'de>>(json: D) -> Result<Vec<Digest>, D::Error> {
    Ok(Option::deserialize(json)?.unwrap_or_default())
}

impl Platform {
    fn is_ours(&self) -> bool {
        self.os == "linux" && self.architecture == "amd64"
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&format!("{}/{}", self.os, self.architecture)))
    }
}

impl Config {
    pub fn parse(json: &[u8]) -> Result<Self> {
        let config: Self = parse(json).context("its config is not a container image's")?;
        let platform = &config.platform;
        ensure!(platform.is_ours(), "its platform is {platform}, but sandboxes run linux/amd64");
        Ok(config)
    }
}

pub enum Part {
    Manifest,
    Config,
}

/// Follows indexes down to the image for our platform, and returns its config and its layers.
pub fn resolve(
    mut document: Document,
    mut fetch: impl FnMut(Part, &Digest) -> Result<Vec<u8>>,
) -> Result<(Config, Vec<Descriptor>)> {
    let mut verified = |part, digest: &Digest| {
        let json = fetch(part, digest)?;
        digest.check(&Digest::of(&json)).map(|()| json)
    };
    for _ in 0..=MAX_NESTING {
        match document {
            Document { manifests: Some(choices), .. } => {
                let json = verified(Part::Manifest, &choose(&choices)?.digest);
                document = json.and_then(|json| parse(&json)).context("its manifest")?;
            }
            Document { config: Some(config), layers, .. } => {
                let layers = layers.unwrap_or_default();
                ensure!(layers.len() <= MAX_LAYERS, "it has more than {MAX_LAYERS} layers");
                let json = verified(Part::Config, &config.digest).context("its config")?;
                return Ok((Config::parse(&json)?, layers));
            }
            _ => bail!(
                "its manifest is neither OCI's nor Docker's schema 2; push it again with a newer tool"
            ),
        }
    }
    bail!("its indexes are nested more than {MAX_NESTING} deep")
}

/// Of variants, the plainest, which every CPU runs. An entry that names no platform comes last.
fn choose(choices: &[Descriptor]) -> Result<&Descriptor> {
    let ours =
        choices.iter().filter(|choice| choice.platform.as_ref().is_none_or(Platform::is_ours));
    let best = ours.min_by_key(|choice| choice.platform.as_ref().ok_or(()).map(|it| &it.variant));
    best.ok_or_else(|| {
        let platforms = choices.iter().flat_map(|choice| &choice.platform).take(16);
        let platforms = Vec::from_iter(platforms.map(Platform::to_string)).join(", ");
        anyhow!("it has no image for the platform linux/amd64, only for: {platforms}")
    })
}

pub fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    serde_json::from_slice(json)
        .map_err(|error| anyhow!("its JSON is malformed: {}", printable(&error.to_string())))
}

pub fn read_document(source: impl Read) -> Result<Vec<u8>> {
    let mut json = Vec::new();
    source.take(MAX_DOCUMENT + 1).read_to_end(&mut json)?;
    ensure!(json.len() as u64 <= MAX_DOCUMENT, "it is over the limit of 8 MiB");
    Ok(json)
}
