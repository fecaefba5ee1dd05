//! Requests to two hosts, under a policy that allows now one and now the other.

use std::path::Path;
use std::{fs, iter};

use anyhow::{Result, ensure};
use fastrand::Rng;
use serde_json::json;

use crate::client::Sandbox;
use crate::stress::baseline::entries;
use crate::stress::ledger::Mark;
use crate::stress::requests::same;
use crate::stress::shared::CANARY;
use crate::stress::site::Site;

const HOSTS: [&str; 2] = ["a.example.com", "b.example.com"];

pub fn run(site: &Site) -> Result<()> {
    let request_body =
        json!({ "templateID": "minimal", "envVars": { "CANARY": "${e2b.secrets.CANARY}" } });
    let lanes = site.pace.run_concurrently(0..4, |_, rng| {
        let sandbox = site.create_with(request_body.clone())?;
        let mut passed = Vec::new();
        while let count @ 1.. = iter::from_fn(|| site.pace.turn()).take(10).count() {
            passed.extend(ask(site, &sandbox, count, rng)?);
            site.sample_daemon_memory()?;
        }
        ensure!(site.output_of(&sandbox, "echo $CANARY")?.len() > 1, "it has no placeholder");
        site.pause(&sandbox)?;
        Ok(passed)
    })?;
    let mut passed = lanes.concat();
    let mut seen = site.mock.paths();
    passed.sort();
    seen.sort();
    ensure!(seen == passed, "the server saw {} requests, and {} passed", seen.len(), passed.len());
    site.report(format!("{} passed, and the rest were denied", passed.len()));
    search(&site.home().join("serve/paused"))
}

/// Changes the policy, makes `count` requests, and gives the paths of those that passed.
fn ask(site: &Site, sandbox: &Sandbox, count: usize, rng: &mut Rng) -> Result<Vec<String>> {
    let allowed = HOSTS[rng.usize(..2)];
    site.allow_only(sandbox, allowed)?;
    let mut script = String::new();
    let mut expected = String::new();
    let mut passed = Vec::new();
    for _ in 0..count {
        let host = HOSTS[rng.usize(..2)];
        let path = format!("/{}", site.name());
        script += &format!("wget -qO- http://{host}{path} 2>/dev/null || echo denied\n");
        if host == allowed {
            expected += &format!("{path}\n");
            site.ledger.expect(Mark::Request { path: path.clone() });
            passed.push(path);
        } else {
            expected += "denied\n";
            site.ledger.expect(Mark::Denial { sandbox: sandbox.id.clone() });
        }
    }
    same("what the guest got", site.output_of(sandbox, &script)?.as_bytes(), expected.as_bytes())?;
    Ok(passed)
}

/// Searches guests' memory and state for the secret. Their disks are too large and too empty to
/// read.
fn search(path: &Path) -> Result<()> {
    if path.is_dir() {
        return entries(path).iter().try_for_each(|name| search(&path.join(name)));
    }
    if fs::metadata(path)?.len() < 1 << 30 {
        let found = memchr::memmem::find(&fs::read(path)?, CANARY.as_bytes());
        ensure!(found.is_none(), "{} holds the secret", path.display());
    }
    Ok(())
}
