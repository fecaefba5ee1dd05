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
use crate::limits::{CPUS, DEFAULT_DISK_SIZE, MEMORY_MIB};
use crate::serve::body::{Request, header, json_reply, read_json};
use crate::serve::database::Project;
use crate::serve::entry::Facts;
use crate::serve::fleet::{Fleet, Seed};
use crate::serve::grants::{self, split_secrets};
use crate::serve::problem::{Outcome, Problem};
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
    let policy = grants::for_request(&fleet, &project, &narrowing)?;
    let env = wish.env_vars.unwrap_or_default();
    split_secrets(env.clone(), &policy)?;

    let name = wish.template.unwrap_or("base".to_owned());
    let usual = SandboxConfig::of(open_template(&fleet, &name).await?);
    let (cpus, memory_mib) =
        (wish.cpu_count.unwrap_or(usual.cpus), wish.memory_mib.unwrap_or(usual.memory_mib));
    let most_memory = project.max_memory_mib.min(*MEMORY_MIB.end());
    if !CPUS.contains(&cpus) || !(*MEMORY_MIB.start()..=most_memory).contains(&memory_mib) {
        let (least_memory, most_cpus) = (MEMORY_MIB.start(), CPUS.end());
        return Err(Problem::invalid(format!(
            "cpuCount must be from 1 to {most_cpus}, and memoryMB from {least_memory} to {most_memory}"
        )));
    }
    // Code that was written for E2B expects its own templates to start there.
    let process = &usual.template.settings.process;
    let is_base = matches!(&*name, "base" | "code-interpreter-v1");
    let facts = Facts {
        user: process.user.clone().or(is_base.then(|| "user".to_owned())),
        folder: process.workdir.clone().or(is_base.then(|| "/home/user".to_owned())),
        template: name,
        cpus,
        memory_mib,
        disk_mib: usual.limits.disk_size.unwrap_or(DEFAULT_DISK_SIZE).0 >> 20,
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
        was_drained: false,
    };
    if json!(facts).to_string().len() > LONGEST_FACTS {
        return Err(Problem::invalid(format!(
            "metadata, envVars and network may have {LONGEST_FACTS} bytes together"
        )));
    }
    let (jailed, emulated) = (fleet.options.jailed, fleet.options.emulated);
    let config =
        SandboxConfig { cpus, memory_mib, jailed, emulated, policy: policy.into(), ..usual };
    let entry = fleet.create(&project, Seed::Template(config.into()), facts, timeout).await?;
    Ok(json_reply(StatusCode::CREATED, &credentials(&entry)))
}

/// Only a template that the operator has. A tenant cannot have the host pull an image.
async fn open_template(fleet: &Fleet, name: &str) -> Outcome<Template> {
    let installation = &fleet.installation;
    let found = name
        .parse()
        .ok()
        .map(|name| Template::find(&installation.home, &name))
        .transpose()?
        .flatten();
    let template =
        found.ok_or_else(|| Problem::not_found(format!("there is no template named {name:?}")))?;
    if template.artifact().is_none_or(|artifact| installation.cache.has(artifact)) {
        return Ok(template);
    }
    let cache = installation.cache.clone();
    Ok(spawn_blocking(move || template.prepare(&cache).map(|()| template))
        .await
        .context("the build failed")??)
}
