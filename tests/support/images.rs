//! Makes container images, and builds templates from them.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::cli::{Outcome, bellglass, home};
use super::scratch;

pub const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";

pub fn digest(bytes: &[u8]) -> String {
    format!("sha256:{:x}", Sha256::digest(bytes))
}

/// An archive of files that anyone may run.
pub fn layer(files: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (path, contents) in files {
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o755);
        header.set_size(contents.len() as u64);
        archive.append_data(&mut header, path, *contents).unwrap();
    }
    archive.into_inner().unwrap()
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// An OCI layout.
pub struct Layout(pub PathBuf);

impl Layout {
    /// With one image, whose config is laid over that of a plain linux/amd64 one.
    pub fn of(layers: &[Vec<u8>], config: Value) -> Self {
        let layout = Self(scratch());
        fs::create_dir_all(layout.0.join("blobs/sha256")).unwrap();
        fs::write(layout.0.join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#).unwrap();
        layout.set_index(&[layout.add_image(layers, config)]);
        layout
    }

    /// Returns the manifest's descriptor.
    pub fn add_image(&self, layers: &[Vec<u8>], overrides: Value) -> Value {
        let diff_ids = Vec::from_iter(layers.iter().map(|layer| digest(layer)));
        let rootfs = json!({ "type": "layers", "diff_ids": diff_ids });
        let mut config = json!({ "os": "linux", "architecture": "amd64", "rootfs": rootfs });
        config.as_object_mut().unwrap().extend(overrides.as_object().unwrap().clone());
        let add_layer = |layer: &Vec<u8>| self.add("application/vnd.oci.image.layer.v1.tar", layer);
        let manifest = json!({
            "schemaVersion": 2,
            "config": self.add("application/vnd.oci.image.config.v1+json", config.to_string().as_bytes()),
            "layers": Vec::from_iter(layers.iter().map(add_layer)),
        });
        let mut descriptor = self.add(MANIFEST, manifest.to_string().as_bytes());
        descriptor["platform"] =
            json!({ "os": config["os"], "architecture": config["architecture"] });
        descriptor
    }

    pub fn set_index(&self, manifests: &[Value]) {
        let index = json!({ "schemaVersion": 2, "manifests": manifests });
        fs::write(self.0.join("index.json"), index.to_string()).unwrap();
    }

    pub fn blob(&self, digest: &str) -> PathBuf {
        self.0.join("blobs").join(digest.replace(':', "/"))
    }

    pub fn path(&self) -> &str {
        self.0.to_str().unwrap()
    }

    fn add(&self, media_type: &str, blob: &[u8]) -> Value {
        fs::write(self.blob(&digest(blob)), blob).unwrap();
        json!({ "mediaType": media_type, "digest": digest(blob), "size": blob.len() })
    }
}

/// `template build`, with this test's own logins.
pub fn build(name: &str, options: &[&str]) -> Command {
    let mut command = bellglass(&["template", "build", name]);
    command.args(options).env("DOCKER_CONFIG", std::env::temp_dir());
    command
}

/// What `template ls` says of one.
pub fn listed(name: &str) -> Value {
    let all = Outcome::of(&mut bellglass(&["template", "ls", "--json"])).success();
    let all: Vec<Value> = serde_json::from_str(&all).unwrap();
    all.into_iter().find(|template| template["name"] == name).unwrap_or_default()
}

pub fn image_of(name: &str) -> PathBuf {
    home().join("templates").join(name).join("image.erofs")
}

pub fn generations() -> Vec<PathBuf> {
    entries(&home().join("generations"))
}

pub fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths =
        Vec::from_iter(fs::read_dir(folder).into_iter().flatten().map(|it| it.unwrap().path()));
    paths.sort();
    paths
}

/// Checks that `command` fails with all of `words`, and that no template has changed.
#[track_caller]
pub fn assert_refused(command: &mut Command, words: &[&str]) -> Outcome {
    let state = || ["templates", "generations", "run"].map(|name| entries(&home().join(name)));
    let (before, outcome) = (state(), Outcome::of(command));
    outcome.failure(125, words);
    assert_eq!(state(), before);
    outcome
}

/// Runs a script of bash's in `folder`, and returns its output.
#[track_caller]
pub fn bash(folder: &Path, script: &str) -> String {
    Outcome::of(Command::new("bash").args(["-euo", "pipefail", "-c", script]).current_dir(folder))
        .success()
}

/// The folder that `tests/fixtures/prepare` gives.
pub fn fixture(name: &str) -> PathBuf {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/prepare");
    Outcome::of(Command::new(script).arg(name)).success().trim_end().into()
}
