//! A restore, one command, and the end. Every time counts from just before the VMM is forked.

use std::fs::File;

use anyhow::Result;
use bellglass_sandbox::protocol::Request;
use bellglass_sandbox::refresh::{self, Persona};
use bellglass_sandbox::{sparse, vmm_api};

use crate::command;
use crate::sample::Sample;
use crate::vm::{Recipe, Vm};

/// Takes a snapshot as a sandbox's template does. It is in the folder of the VM returned.
pub fn prepare(recipe: &Recipe) -> Result<Vm> {
    let mut vm = recipe.boot(&["--api-sock", "api"])?;
    take_snapshot(&mut vm).map_err(|error| vm.explain(error))?;
    Ok(vm)
}

fn take_snapshot(vm: &mut Vm) -> Result<()> {
    vm.await_ready()?;
    vm.ask(&refresh::request(Persona::New)?)?;
    command::run(vm, &mut Sample::default())?;
    let _open_in_the_snapshot = vm.ask(&Request::GreetAgain)?;
    vmm_api::pause(&vm.file("api"))?;
    vmm_api::create_snapshot(&vm.file("api"), "state", "memory")?;
    Ok(vm.kill()?)
}

pub fn measure(recipe: &Recipe, original: &Vm, sample: &mut Sample) -> Result<()> {
    let load = vmm_api::load_request(&original.file("state"), &original.file("memory"));
    // A sandbox's VMM serves the API too, so that it can be paused.
    let mut vm = recipe.start(&["--api-sock", "api", "--load-snapshot"], &load, |disk| {
        let source = File::open(original.file("disk"))?;
        Ok(sparse::copy(&source, disk, source.metadata()?.len())?)
    })?;
    phases(&mut vm, recipe, sample).map_err(|error| vm.explain(error))
}

fn phases(vm: &mut Vm, recipe: &Recipe, sample: &mut Sample) -> Result<()> {
    vm.await_ready()?;
    sample.time("agent ready", vm.age());
    vm.ask(&refresh::request(Persona::New)?)?;
    sample.time("own identity", vm.age());
    command::run_and_end(vm, recipe, sample)
}
