//! Turns a request for a sandbox into its config, refusing what cannot be honoured.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use bellglass_audit::Timestamp;
use hyper::StatusCode;
use serde::Deserialize;
use serde_json::json;
use tokio::task::spawn_blocking;

use super::describe::credentials;
use super::network::Network;
use super::{Others, timeout_of};
use crate::limits::DEFAULT_DISK_SIZE;
use crate::serve::body::{Request, header, json_reply, read_json};
use crate::serve::database::Project;
use crate::serve::database::templates::Traits;
use crate::serve::entry::Facts;
use crate::serve::fleet::{Fleet, Seed};
use crate::serve::grants::{self, split_secrets};
use crate::serve::problem::{Outcome, Problem};
use crate::serve::templates::{self, Found, check_shape, usual_process};
use crate::template::Process;
use crate::{SandboxConfig, Template};

/// For its metadata, its variables and its hosts together, all of which are kept for its whole life.
const LONGEST_FACTS: usize = 64 << 10;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Wish {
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
    others: Others,
}

pub async fn create(fleet: Arc<Fleet>, project: Project, request: Request) -> Outcome {
    let idempotency_key = header(&request, "idempotency-key").map(str::to_owned);
    let wish: Wish = read_json(request).await?;
    // A retry that overtakes its first attempt waits for that.
    let _only_attempt = fleet.attempt(&project, idempotency_key.as_deref()).await;
    let earlier = idempotency_key.as_ref().and_then(|key| {
        fleet.all().into_iter().find(|it| {
            it.project == project.name && it.facts().idempotency_key.as_ref() == Some(key)
        })
    });
    if let Some(entry) = earlier {
        return Ok(json_reply(StatusCode::CREATED, &credentials(&entry)));
    }

    wish.others.refuse(
        &json!({ "secure": true, "autoPauseMemory": true, "autoResume": { "enabled": false } }),
    )?;
    let timeout = timeout_of(&fleet, wish.timeout)?;
    let narrowing =
        wish.network.unwrap_or_default().narrowing(wish.allow_internet_access != Some(false))?;
    let policy = Arc::new(grants::for_request(&fleet, &project, &narrowing)?);

    let name = wish.template.unwrap_or("base".to_owned());
    let (seed, traits, _lock) = match templates::find(&fleet, &project, &name)? {
        Found::Template(template) => {
            let usual = SandboxConfig::of(prepare(&fleet, template).await?);
            let config = SandboxConfig {
                cpus: wish.cpu_count.unwrap_or(usual.cpus),
                memory_mib: wish.memory_mib.unwrap_or(usual.memory_mib),
                jailed: fleet.options.jailed,
                emulated: fleet.options.emulated,
                policy: policy.clone(),
                ..usual
            };
            let traits = traits_of(&config);
            (Seed::Template(config.into()), traits, None)
        }
        Found::Snapshot { traits, folder, lock } => {
            refuse_another("cpuCount", wish.cpu_count.map(u32::from), traits.cpus.into())?;
            refuse_another("memoryMB", wish.memory_mib, traits.memory_mib)?;
            (Seed::Snapshot { folder, policy: policy.clone() }, traits, Some(lock))
        }
    };
    let Traits { cpus, memory_mib, disk_mib, user, folder, mut env } = traits;
    check_shape(&project, Some(cpus), Some(memory_mib))?;
    env.extend(wish.env_vars.unwrap_or_default());
    split_secrets(env.clone(), &policy)?;
    let facts = Facts {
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
        idempotency_key,
        // These are set when it has started.
        access_token: String::new(),
        traffic_token: String::new(),
        started_at: Timestamp(0),
        ends_at: Timestamp(0),
        has_run_for: Duration::ZERO,
        running_since: Timestamp(0),
        was_drained: false,
    };
    if json!(facts).to_string().len() > LONGEST_FACTS {
        return Err(Problem::invalid(format!(
            "metadata, envVars and network may have {LONGEST_FACTS} bytes together"
        )));
    }
    let entry = fleet.create(&project, seed, facts, timeout).await?;
    templates::note_start(&fleet, &project, &name);
    Ok(json_reply(StatusCode::CREATED, &credentials(&entry)))
}

fn traits_of(config: &SandboxConfig) -> Traits {
    let Process { user, workdir: folder, .. } = usual_process(&config.template);
    let disk_mib = config.limits.disk_size.unwrap_or(DEFAULT_DISK_SIZE).0 >> 20;
    Traits {
        cpus: config.cpus,
        memory_mib: config.memory_mib,
        disk_mib,
        user,
        folder,
        env: BTreeMap::new(),
    }
}

fn refuse_another(name: &str, wished: Option<u32>, saved: u32) -> Outcome<()> {
    match wished {
        Some(wished) if wished != saved => {
            Err(Problem::invalid(format!("a snapshot fixes {name}, and this one's is {saved}")))
        }
        _ => Ok(()),
    }
}

/// A built-in template is made at its first use.
async fn prepare(fleet: &Fleet, template: Template) -> Outcome<Template> {
    let installation = &fleet.installation;
    if template.artifact().is_none_or(|artifact| installation.cache.has(artifact)) {
        return Ok(template);
    }
    let cache = installation.cache.clone();
    Ok(spawn_blocking(move || template.prepare(&cache).map(|()| template))
        .await
        .context("the build failed")??)
}
