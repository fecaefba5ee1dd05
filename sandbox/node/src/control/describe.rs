//! A sandbox in E2B's words.

use serde_json::{Value, json};

use crate::error::ApiResult;
use crate::handle::SandboxHandle;
use crate::node::Node;

/// The SDKs decide by it what they may ask of a guest. The next ones add file metadata.
pub const ENVD_VERSION: &str = "0.5.7";

/// All that a client needs in order to use it. Revoking the client's `key` takes that away again.
pub fn credentials(node: &Node, entry: &SandboxHandle, key: &str) -> ApiResult<Value> {
    node.note_token_holder(entry, key)?;
    let (facts, mut described) = (entry.facts(), details(entry));
    described["envdAccessToken"] = facts.access_token.as_str().into();
    described["trafficAccessToken"] = facts.traffic_token.as_str().into();
    Ok(described)
}

pub fn details(entry: &SandboxHandle) -> Value {
    let facts = entry.facts();
    json!({
        "sandboxID": entry.id,
        "templateID": facts.template,
        "alias": facts.template,
        "clientID": "bellglass",
        // Without one, an SDK would make up hosts in E2B's own domain.
        "domain": entry.domain,
        "envdVersion": ENVD_VERSION,
        "state": state(entry),
        "startedAt": facts.started_at,
        "endAt": facts.ends_at,
        "cpuCount": facts.cpus,
        "memoryMB": facts.memory_mib,
        "diskSizeMB": facts.disk_mib,
        "metadata": facts.metadata,
        "allowInternetAccess": facts.narrowing.allows_any(),
        "network": facts.narrowing.to_json(),
        "lifecycle": { "autoResume": false, "onTimeout": if facts.pauses_at_deadline { "pause" } else { "kill" } },
        "pausedRetentionSeconds": null,
        "expiresAt": null,
    })
}

pub fn state(entry: &SandboxHandle) -> &'static str {
    if entry.is_running() { "running" } else { "paused" }
}
