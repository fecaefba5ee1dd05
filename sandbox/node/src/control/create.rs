//! Turns a request for a sandbox into its config, refusing what cannot be honoured.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use bellglass_audit::{Timestamp, hex};
use bellglass_core::ProcessDefaults;
use bellglass_core::limits::DEFAULT_DISK_SIZE;
use bellglass_machine::SandboxConfig;
use bellglass_storage::template::Template;
use hyper::StatusCode;
use hyper::header::HeaderValue;
use serde::Deserialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::task::spawn_blocking;

use super::describe::credentials;
use super::network::Network;
use super::{UnknownFields, timeout_of};
use crate::body::{Request, json_reply, read_json};
use crate::database::templates::SandboxDefaults;
use crate::database::{Creation, Project};
use crate::error::{ApiError, ApiResult};
use crate::grants::{self, LogSettings, split_secrets};
use crate::handle::{SandboxHandle, SandboxRecord};
use crate::node::{Node, SandboxSource, TokenHolders};
use crate::templates::{self, Found, check_shape, usual_process};

/// For its metadata, its variables and its hosts together, all of which are kept for its whole life.
const LONGEST_FACTS: usize = 64 << 10;

/// Of its metadata, and again of its variables. Each takes far more memory than a short text does.
const MAX_ENTRIES: usize = 1024;

const LONGEST_IDEMPOTENCY_KEY: usize = 255;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct CreateSandboxRequest {
    #[serde(rename = "templateID")]
    template: Option<String>,
    timeout: Option<u32>,
    cpu_count: Option<u8>,
    #[serde(rename = "memoryMB")]
    memory_mib: Option<u32>,
    auto_pause: Option<bool>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<Network>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    #[serde(flatten)]
    others: UnknownFields,
}

pub async fn create(node: Arc<Node>, project: Project, key: String, request: Request) -> ApiResult {
    let idempotency_key = request.headers().get("idempotency-key").cloned();
    let body: Value = read_json(request).await?;
    let creation = idempotency_key.map(|key| creation_of(&key, &body)).transpose()?;
    let wish: CreateSandboxRequest = serde_json::from_value(body)
        .map_err(|error| ApiError::invalid(format!("the request's JSON: {error}")))?;
    let mut _only_attempt = None;
    if let Some(creation) = &creation {
        // A retry that overtakes its first attempt waits for that.
        _only_attempt = Some(node.attempt(&project, &creation.idempotency_key).await);
        if let Some(entry) = earlier_result(&node, &project, creation)? {
            return Ok(json_reply(StatusCode::CREATED, &credentials(&node, &entry, &key)?));
        }
    }

    wish.others.refuse(
        &json!({ "secure": true, "autoPauseMemory": true, "autoResume": { "enabled": false } }),
    )?;
    let timeout = timeout_of(&node, wish.timeout)?;
    let narrowing =
        wish.network.unwrap_or_default().narrowing(wish.allow_internet_access != Some(false))?;
    let policy = Arc::new(grants::for_request(&node, &project, &narrowing)?);

    let name = wish.template.unwrap_or("base".to_owned());
    let (seed, traits, _lock) = match templates::find(&node, &project, &name)? {
        Found::Template(template) => {
            let usual = SandboxConfig::of(prepare(&node, template).await?);
            let config = SandboxConfig {
                cpus: wish.cpu_count.unwrap_or(usual.cpus),
                memory_mib: wish.memory_mib.unwrap_or(usual.memory_mib),
                jailed: node.options.jailed,
                emulated: node.options.emulated,
                policy: policy.clone(),
                limits: project.limits.or(usual.limits),
                ..usual
            };
            let traits = traits_of(&config);
            (SandboxSource::Template(config.into()), traits, None)
        }
        Found::Snapshot { traits, folder, lock } => {
            refuse_another("cpuCount", wish.cpu_count.map(u32::from), traits.cpus.into())?;
            refuse_another("memoryMB", wish.memory_mib, traits.memory_mib)?;
            (SandboxSource::Snapshot { folder, policy: policy.clone() }, traits, Some(lock))
        }
    };
    let SandboxDefaults { cpus, memory_mib, disk_mib, user, folder, mut env } = traits;
    check_shape(&project, Some(cpus), Some(memory_mib))?;
    env.extend(wish.env_vars.unwrap_or_default());
    check_variables(&env)?;
    split_secrets(env.clone(), &policy)?;
    let mut facts = SandboxRecord {
        user,
        folder,
        template: name.clone(),
        cpus,
        memory_mib,
        disk_mib,
        metadata: wish.metadata.unwrap_or_default(),
        env,
        narrowing,
        pauses_at_deadline: wish.auto_pause == Some(true),
        log_settings: None,
        token_holders: TokenHolders::only(&key),
        // These are set when it has started.
        access_token: String::new(),
        traffic_token: String::new(),
        started_at: Timestamp(0),
        ends_at: Timestamp(0),
        has_run_for: Duration::ZERO,
        running_since: Timestamp(0),
        was_drained: false,
        was_idle: false,
    };
    if json!(facts).to_string().len() > LONGEST_FACTS {
        return Err(ApiError::invalid(format!(
            "metadata, envVars and network may have {LONGEST_FACTS} bytes together"
        )));
    }
    if facts.metadata.len().max(facts.env.len()) > MAX_ENTRIES {
        return Err(ApiError::invalid(format!(
            "metadata and envVars may have {MAX_ENTRIES} entries each"
        )));
    }
    facts.log_settings = Some(LogSettings::of(&policy));
    let entry = node.create(&project, seed, facts, timeout, creation.as_ref()).await?;
    templates::note_start(&node, &project, &name);
    Ok(json_reply(StatusCode::CREATED, &credentials(&node, &entry, &key)?))
}

/// The hash is of the parsed body, so that the order and the spacing of its fields do not count.
fn creation_of(idempotency_key: &HeaderValue, body: &Value) -> ApiResult<Creation> {
    let key = idempotency_key.to_str().ok().filter(|key| key.len() <= LONGEST_IDEMPOTENCY_KEY);
    let key = key.ok_or_else(|| {
        ApiError::invalid(format!(
            "an Idempotency-Key is at most {LONGEST_IDEMPOTENCY_KEY} characters of ASCII"
        ))
    })?;
    let request_hash = hex(&Sha256::digest(body.to_string()));
    Ok(Creation { idempotency_key: key.to_owned(), request_hash })
}

/// The sandbox that an earlier request with the same idempotency key made.
fn earlier_result(
    node: &Node,
    project: &Project,
    creation: &Creation,
) -> ApiResult<Option<Arc<SandboxHandle>>> {
    let earlier = node.database.creation(&project.name, &creation.idempotency_key)?;
    let Some((id, request_hash)) = earlier else { return Ok(None) };
    let conflict = |why| ApiError::new(StatusCode::CONFLICT, format!("{why}; use a new key"));
    if request_hash.is_some_and(|hash| hash != creation.request_hash) {
        return Err(conflict("the Idempotency-Key was used for a different request".to_owned()));
    }
    let ended = || conflict(format!("the Idempotency-Key made the sandbox {id}, which has ended"));
    node.find(&id).map(Some).ok_or_else(ended)
}

/// A variable that no process can have would fail every command of the sandbox.
fn check_variables(env: &BTreeMap<String, String>) -> ApiResult<()> {
    for (name, value) in env {
        if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
            return Err(ApiError::invalid(format!(
                "envVars: {name:?} cannot be a variable; a name is not empty and has no = or NUL, \
                 and a value has no NUL"
            )));
        }
    }
    Ok(())
}

fn traits_of(config: &SandboxConfig) -> SandboxDefaults {
    let ProcessDefaults { user, workdir: folder, .. } = usual_process(&config.template);
    let disk_mib = config.limits.disk_size.unwrap_or(DEFAULT_DISK_SIZE).0 >> 20;
    SandboxDefaults {
        cpus: config.cpus,
        memory_mib: config.memory_mib,
        disk_mib,
        user,
        folder,
        env: BTreeMap::new(),
    }
}

fn refuse_another(name: &str, wished: Option<u32>, saved: u32) -> ApiResult<()> {
    match wished {
        Some(wished) if wished != saved => {
            Err(ApiError::invalid(format!("a snapshot fixes {name}, and this one's is {saved}")))
        }
        _ => Ok(()),
    }
}

/// A built-in template is made at its first use.
async fn prepare(node: &Node, template: Template) -> ApiResult<Template> {
    let installation = &node.installation;
    if template.artifact().is_none_or(|artifact| installation.cache.has(artifact)) {
        return Ok(template);
    }
    let cache = installation.cache.clone();
    Ok(spawn_blocking(move || template.prepare(&cache).map(|()| template))
        .await
        .context("the build failed")??)
}
