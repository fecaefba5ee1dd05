//! Turns the command line's options into a plan and its manifest, and refuses options that would
//! have no effect.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, UNIX_EPOCH};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use bellglass_machine::vm::BOOT_ARGS;
use bellglass_setup::installation::{AGENT, CLI, JAILER, VMM};
use bellglass_setup::{Artifact, Installation, qemu};
use clap::ValueEnum;
use tokio::process::Command;
use tokio::time::timeout;

use crate::cli::Options;
use crate::host::Placement;
use crate::manifest::{Facts, GUEST_KERNELS, InputFile, Manifest, machine_facts, timestamp};
use crate::plan::{Case, Host, Plan, Scenario, Side, Vmm, distinct};
use crate::record::FORMAT;

const MAX_CASES: usize = 1000;

/// Returns the plan, and notes on what it leaves out. With no `scenarios`, it has all that it can.
pub async fn plan(
    installation: &Installation,
    scenarios: &[Scenario],
    options: &Options,
) -> Result<(Plan, Vec<String>)> {
    let mut notes = Vec::new();
    let is_all = scenarios.is_empty();
    let mut scenarios = choose(scenarios, options, &mut notes)?;
    for scenario in scenarios.clone() {
        match scenario.template().1.map(|image| installation.cache.require(image)) {
            Some(Err(error)) if is_all => {
                notes.push(format!("`{scenario}` was left out: {error:#}."));
                scenarios.retain(|other| *other != scenario);
            }
            image => _ = image.transpose()?,
        }
    }
    let cases = sweep(&scenarios, options)?;
    if options.phases && cases.iter().any(|case| case.concurrency > 1) {
        notes.push("Phases are absent for several guests at once: their traces would mix.".into());
    }

    let kernel = match &options.kernel {
        Some(path) => file(path)?,
        None => installation.cache.require(Artifact::Kernel)?,
    };
    let program = options.vmm.as_deref().map_or_else(|| installation.program(VMM), file)?;
    let is_ours = loads_by_flag(&program, options).await?;
    let mut vmms = vec![Vmm {
        side: Side::Ours,
        loads_by_flag: is_ours,
        huge_cache: is_ours,
        program,
        arguments: Vec::new(),
        kernel: kernel.clone(),
        boot_args: options.boot_args.clone(),
    }];
    if let Some(program) = options.peer.as_deref().map(file).transpose()? {
        let is_ours = loads_by_flag(&program, options).await?;
        vmms.push(Vmm {
            side: Side::Peer,
            loads_by_flag: is_ours,
            huge_cache: is_ours || options.peer_huge_cache,
            program,
            arguments: options.peer_arg.clone(),
            kernel: options.peer_kernel.as_deref().map_or(Ok(kernel), file)?,
            boot_args: options.peer_boot_args.as_ref().unwrap_or(&options.boot_args).clone(),
        });
    }
    let plan = Plan {
        cases,
        vmms,
        api_only: options.api_only,
        runs: options.runs,
        warm_ups: options.warm_ups,
        clones: options.clones,
        files: options.files.unwrap_or(10_000),
        images: Vec::new(),
        counts: options.counts,
        phases: options.phases,
        scratch: "/dev/shm".into(),
        host_is_new: false,
        modules: Vec::new(),
    };
    Ok((plan, notes))
}

/// Returns the scenarios to run. It refuses an option that none of them uses, and adds a note for
/// one that only some use.
fn choose(asked: &[Scenario], options: &Options, notes: &mut Vec<String>) -> Result<Vec<Scenario>> {
    const AS_SHIPPED: &str = "`run`, `audit`, `egress`, `mounts`, `build` and the daemon's scenarios \
        measure bellglass as it is installed, so they take no --vmm, --kernel, --boot-args or --api-only";
    let mut chosen = distinct(if asked.is_empty() { Scenario::value_variants() } else { asked });
    let Options { vmm, kernel, boot_args, api_only, peer, .. } = options;
    if vmm.is_some() || kernel.is_some() || boot_args != BOOT_ARGS || *api_only {
        ensure!(!asked.iter().any(|scenario| scenario.measures_sandbox()), AS_SHIPPED);
        if asked.is_empty() {
            notes.push(format!("{AS_SHIPPED}. They were left out."));
        }
        chosen.retain(|scenario| !scenario.measures_sandbox());
    }
    if peer.is_some() && chosen.iter().any(|scenario| scenario.measures_sandbox()) {
        ensure!(
            !chosen.iter().all(|scenario| scenario.measures_sandbox()),
            "a peer has no sandbox to measure; leave out --peer"
        );
        notes.push(
            "The peer is absent from the scenarios of a whole sandbox, since it has none.".into(),
        );
    }
    ensure!(
        !options.peer_huge_cache
            || chosen.contains(&Scenario::Restore)
            || chosen.contains(&Scenario::Density),
        "--peer-huge-cache is only for restore and density"
    );
    ensure!(
        options.clones.is_none()
            || chosen.contains(&Scenario::Density)
            || chosen.contains(&Scenario::Idle),
        "--clones is only for density and idle"
    );
    ensure!(
        !options.counts
            || options.concurrency.contains(&1) && chosen.iter().any(|it| !it.is_long()),
        "--counts needs one guest at a time, and is not for density, build, burst, idle or reclaim"
    );
    ensure!(
        options.files.is_none() || chosen.contains(&Scenario::Mounts),
        "--files is only for mounts"
    );
    ensure!(
        !options.phases
            || options.concurrency.contains(&1)
                && chosen.iter().any(|scenario| scenario.has_phases()),
        "--phases needs boot, restore, run or start, with one guest at a time"
    );
    for scenario in
        chosen.iter().filter(|scenario| scenario.sets_concurrency() && options.concurrency != [1])
    {
        let how = if *scenario == Scenario::Burst { "all at once" } else { "one at a time" };
        let fact = format!("`{scenario}` starts its guests {how}");
        ensure!(
            !chosen.iter().all(|scenario| scenario.sets_concurrency()),
            "{fact}; leave out --concurrency"
        );
        notes.push(format!("{fact}, whatever --concurrency says."));
    }
    Ok(chosen)
}

/// Returns a case for each combination of a scenario, CPUs, memory and concurrency.
fn sweep(scenarios: &[Scenario], options: &Options) -> Result<Vec<Case>> {
    let mut cases = Vec::new();
    for &scenario in scenarios {
        let concurrency = if scenario.sets_concurrency() { &[1] } else { &*options.concurrency };
        for cpus in distinct(&options.cpus) {
            for memory_mib in distinct(&options.memory) {
                let case = |concurrency| Case { scenario, cpus, memory_mib, concurrency };
                cases.extend(distinct(concurrency).into_iter().map(case));
                ensure!(cases.len() <= MAX_CASES, "the sweep has more than {MAX_CASES} points");
            }
        }
    }
    Ok(cases)
}

/// Checks that `path` is a file, and makes it absolute. It does not resolve links, since a program
/// may behave according to the name that it is called by.
fn file(path: &Path) -> Result<PathBuf> {
    let found = fs::metadata(path).with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(found.is_file(), "{} is not a file", path.display());
    Ok(std::path::absolute(path)?)
}

/// Returns whether a VMM is to restore through `--load-snapshot`, which its help must offer.
async fn loads_by_flag(program: &Path, options: &Options) -> Result<bool> {
    Ok(!options.api_only && output_with_flag(program, "--help").await?.contains("--load-snapshot"))
}

/// Returns what a program prints when it is given just this flag.
async fn output_with_flag(program: &Path, flag: &str) -> Result<String> {
    let mut command = Command::new(program);
    command.arg(flag).stdin(Stdio::null()).kill_on_drop(true);
    let answer = async { anyhow::Ok(timeout(Duration::from_secs(20), command.output()).await??) };
    let output =
        answer.await.with_context(|| format!("cannot run {} {flag}", program.display()))?;
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

async fn version(program: &Path) -> Result<String> {
    let answer = output_with_flag(program, "--version").await?;
    let line = answer.lines().map(str::trim).find(|line| !line.is_empty());
    Ok(line.map_or_else(|| program.display().to_string(), str::to_owned))
}

/// Says in a sentence which kernels the guests boot, unless they all boot a sandbox's.
fn describe_kernels(installation: &Installation, plan: &Plan) -> Option<String> {
    let own = installation.cache.path(Artifact::Kernel);
    let name = |vmm: &Vmm| match vmm.kernel.file_name() {
        Some(name) if vmm.kernel != own => name.display().to_string(),
        _ => "our kernel".to_owned(),
    };
    match &plan.vmms[..] {
        vmms if vmms.iter().all(|vmm| vmm.kernel == own) => None,
        [ours, peer] if ours.kernel != peer.kernel => Some(format!(
            "The guests differ: ours boots {}, and the peer's boots {}.",
            name(ours),
            name(peer)
        )),
        vmms => Some(format!("Every guest boots {}.", name(vmms.first()?))),
    }
}

/// Describes the run that is about to start.
pub async fn manifest(
    installation: &Installation,
    plan: &Plan,
    Placement { clock, host }: Placement,
) -> Result<Manifest> {
    let Installation { cache, .. } = installation;
    let profile =
        if cfg!(debug_assertions) { "debug, so not as fast as it ships" } else { "release" };
    let mut settings = Facts::from([
        ("bellglass-bench".into(), format!("{}, {profile}", env!("CARGO_PKG_VERSION"))),
        ("boots by".into(), if plan.api_only { "API requests" } else { "--config-file" }.into()),
    ]);
    if let Some(clones) = plan.clones {
        settings.insert("clones".into(), clones.to_string());
    }
    if let Some(kernels) = describe_kernels(installation, plan) {
        settings.insert(GUEST_KERNELS.into(), kernels);
    }
    if plan.has(Scenario::Mounts) {
        settings.insert("files".into(), plan.files.to_string());
    }

    let mut files = Vec::<InputFile>::new();
    let mut versions = Vec::new();
    for Vmm { side, program, arguments, kernel, boot_args, loads_by_flag, huge_cache } in &plan.vmms
    {
        files.push(InputFile::hash(&format!("{side}: VMM"), program)?);
        let role = format!("{side}: guest kernel");
        files.push(match files.iter().find(|known| known.path == *kernel) {
            Some(known) => InputFile { role, ..known.clone() },
            None => InputFile::hash(&role, kernel)?,
        });
        versions.push(version(program).await?);
        settings.insert(format!("{side}: guest command line"), boot_args.clone());
        let route =
            if *loads_by_flag { "--load-snapshot, with prefault" } else { "an API request" };
        let pages = if *huge_cache { "huge pages, if the host can" } else { "as written" };
        settings.insert(format!("{side}: snapshot cached"), pages.into());
        settings.insert(format!("{side}: restores by"), route.into());
        if !arguments.is_empty() {
            settings.insert(format!("{side}: arguments"), arguments.join(" "));
        }
    }
    let mut shared = vec![
        ("agent", installation.program(AGENT)?),
        ("template", cache.require(Artifact::MinimalTemplate)?),
        ("blank disk", cache.require(Artifact::BlankDisk)?),
        ("harness and workload", env::current_exe()?),
    ];
    if plan.cases.iter().any(|case| case.scenario.measures_sandbox()) {
        shared
            .extend([(CLI, installation.program(CLI)?), ("jailer", installation.program(JAILER)?)]);
    }
    let mut outer_machine = Facts::new();
    if host == Host::Emulated {
        shared.push(("emulated host's kernel", cache.require(Artifact::StockKernel)?));
        outer_machine = machine_facts();
        let emulator = version(&qemu::require(cache)?).await;
        outer_machine.extend(emulator.ok().map(|version| ("emulator".into(), version)));
    }
    for (role, path) in shared {
        files.push(InputFile::hash(role, &path)?);
    }

    let mut versions = versions.into_iter();
    Ok(Manifest {
        format: FORMAT,
        started: timestamp(UNIX_EPOCH.elapsed()?.as_secs()),
        command: env::args_os().map(|word| word.to_string_lossy().into_owned()).collect(),
        clock,
        host,
        ours: versions.next().unwrap_or_default(),
        peer: versions.next(),
        settings,
        files,
        outer_machine,
    })
}
