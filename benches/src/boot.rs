//! A cold boot, one command, and the end. Every time counts from just before the VMM is forked.

use anyhow::Result;

use crate::command;
use crate::sample::Sample;
use crate::vm::{Recipe, Vm};

pub fn measure(recipe: &Recipe, sample: &mut Sample) -> Result<()> {
    let mut vm = recipe.boot(&["--no-api"])?;
    phases(&mut vm, recipe, sample).map_err(|error| vm.explain(error))
}

fn phases(vm: &mut Vm, recipe: &Recipe, sample: &mut Sample) -> Result<()> {
    let guest = vm.await_ready()?;
    let ready = vm.age();
    // The host cannot see init start, so that is placed by how long the agent says it took.
    sample.time("init", ready.saturating_sub(guest.ready_at.saturating_sub(guest.init_at)));
    sample.time("agent ready", ready);
    command::run_and_end(vm, recipe, sample)
}
