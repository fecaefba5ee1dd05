//! Logins, as `docker login` leaves them: in Docker's config file, or with a helper that it names.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Write};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_PAD_INDIFFERENT};
use serde::Deserialize;

use super::reference::{DEFAULT_REGISTRY, canonical_registry};
use crate::text::last_lines;

/// It cannot be printed.
pub enum Login {
    /// The value of an `Authorization` header.
    Basic(String),
    /// An OAuth refresh token.
    Identity(String),
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DockerConfig {
    auths: BTreeMap<String, Stored>,
    creds_store: String,
    cred_helpers: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Stored {
    auth: String,
    #[serde(alias = "Username")]
    username: String,
    #[serde(alias = "Secret")]
    password: String,
    identitytoken: String,
}

pub fn config_path() -> PathBuf {
    let folder = env::var_os("DOCKER_CONFIG").filter(|folder| !folder.is_empty());
    let folder =
        folder.map_or_else(|| env::home_dir().unwrap_or_default().join(".docker"), PathBuf::from);
    folder.join("config.json")
}

pub fn find(registry: &str) -> Result<Option<Login>> {
    let path = config_path();
    let found = match fs::read_to_string(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        json => json.map_err(Into::into).and_then(|json| find_in(&json, registry)),
    };
    found.with_context(|| format!("cannot get a login from {}", path.display()))
}

fn find_in(json: &str, registry: &str) -> Result<Option<Login>> {
    let json = json.trim_start_matches('\u{feff}');
    if json.trim().is_empty() {
        return Ok(None);
    }
    // The parser's own message could quote a password.
    let config: DockerConfig = serde_json::from_str(json).map_err(|error| {
        anyhow!("it is malformed at line {}, column {}", error.line(), error.column())
    })?;
    let is_ours = |key: &String| {
        let key = key.split_once("://").map_or(&key[..], |(_, rest)| rest);
        canonical_registry(key.split('/').next().unwrap_or_default()) == registry
    };
    let helper = config.cred_helpers.into_iter().find(|(key, _)| is_ours(key));
    let helper = helper.map_or(config.creds_store, |(_, helper)| helper);
    let mut stored = config.auths.into_iter().filter(|(key, _)| is_ours(key));
    match stored.find_map(|(_, stored)| stored.login().transpose()) {
        None if !helper.is_empty() => ask(&helper, registry)?.login(),
        login => login.transpose(),
    }
}

fn ask(helper: &str, registry: &str) -> Result<Stored> {
    ensure!(!helper.contains('/'), "a credential helper's name may not be a path");
    let program = format!("docker-credential-{helper}");
    let mut command = Command::new(&program);
    command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = match command.spawn() {
        // A config is often copied from a machine that had it, and public images need no login.
        Err(error) if error.kind() == ErrorKind::NotFound => {
            eprintln!("bellglass: {program} is not installed, so there is no login for {registry}");
            return Ok(Stored::default());
        }
        child => child.with_context(|| format!("cannot run {program}"))?,
    };
    let server = if registry == DEFAULT_REGISTRY {
        format!("https://index.{registry}/v1/")
    } else {
        registry.to_owned()
    };
    // A helper that does not read says why below.
    let _ = child.stdin.take().map(|mut stdin| stdin.write_all(server.as_bytes()));
    let output = child.wait_with_output()?;
    if output.status.success() {
        return serde_json::from_slice(&output.stdout)
            .ok()
            .with_context(|| format!("{program} gave a malformed answer"));
    }
    match last_lines(&output.stdout, 1).concat() {
        words if words.contains("credentials not found") => Ok(Stored::default()),
        words => bail!("{program} failed: {words}"),
    }
}

impl Stored {
    fn login(self) -> Result<Option<Login>> {
        let basic = |pair: &[u8]| Login::Basic(format!("Basic {}", STANDARD.encode(pair)));
        Ok(Some(if !self.identitytoken.is_empty() {
            Login::Identity(self.identitytoken)
        } else if self.username == "<token>" {
            Login::Identity(self.password)
        } else if !self.auth.is_empty() {
            let pair = STANDARD_PAD_INDIFFERENT.decode(self.auth.trim());
            basic(&pair.ok().context("its `auth` is not USER:PASSWORD in base64")?)
        } else if !self.username.is_empty() {
            basic(format!("{}:{}", self.username, self.password).as_bytes())
        } else {
            return Ok(None);
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn header(json: &str, registry: &str) -> Option<String> {
        find_in(json, registry).unwrap().map(|(Login::Basic(text) | Login::Identity(text))| text)
    }

    #[test]
    fn a_login_is_only_for_its_own_registry() {
        let json = format!(
            "\u{feff}{{\"auths\": {{\r\n\"https://index.{DEFAULT_REGISTRY}/v1/\": {{\"auth\": \"YTpi\"}},\r\n\
             \"Example.com:5000\": {{\"username\": \"c\", \"password\": \"d\"}}, \"example.org\": {{}}}}}}"
        );
        assert_eq!(header(&json, DEFAULT_REGISTRY).unwrap(), "Basic YTpi");
        assert_eq!(header(&json, "example.com:5000").unwrap(), "Basic Yzpk");
        for other in ["example.com", "example.com:500", "example.org"] {
            assert_eq!(header(&json, other), None);
        }
    }

    #[test]
    fn an_error_never_quotes_the_file() {
        let error =
            find_in(r#"{"auths": {"example.com": "hunter2"}}"#, "example.com").err().unwrap();
        assert_eq!(format!("{error:#}"), "it is malformed at line 1, column 35");
    }
}
