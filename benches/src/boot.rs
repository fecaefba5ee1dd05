//! A cold boot, one command, and the end. Every time counts from just before the VMM is forked.

use std::time::Instant;

use anyhow::{Result, bail, ensure};
use bellglass_sandbox::protocol::{Event, Exec, Exit, Request};

use crate::memory::resident_beside_guest_kib;
use crate::sample::Sample;
use crate::vm::{Recipe, Vm};

pub fn measure(recipe: &Recipe, sample: &mut Sample) -> Result<()> {
    let mut vm = recipe.start()?;
    phases(&mut vm, recipe, sample).map_err(|error| vm.explain(error))
}

fn phases(vm: &mut Vm, recipe: &Recipe, sample: &mut Sample) -> Result<()> {
    let guest = vm.await_ready()?;
    let ready = vm.age();
    // The host cannot see init start, so that is placed by how long the agent says it took.
    sample.time("init", ready.saturating_sub(guest.ready_at.saturating_sub(guest.init_at)));
    sample.time("agent ready", ready);

    let mut command = vm.request(&Request::Exec(Exec::new(["sh", "-c", "echo hi"])))?;
    let mut output = Vec::new();
    let exit = loop {
        match command.receive()? {
            Event::Started { .. } => {}
            Event::Stdout(bytes) if output.is_empty() => {
                sample.time("first output", vm.age());
                output = bytes;
            }
            Event::Exited(exit) => break exit,
            event => bail!("the command gave {event:?}"),
        }
    };
    let exited = vm.age();
    ensure!(exit == Exit::Code(0) && output == b"hi\n", "the command gave {output:?} and {exit:?}");
    sample.time("exit", exited);

    // The clock stands still while memory is counted.
    let resident = resident_beside_guest_kib(vm.pid(), recipe.memory_mib);
    let killed = Instant::now();
    vm.kill()?;
    sample.time("reaped", exited + killed.elapsed());
    sample.size("resident beside guest RAM", resident?);
    Ok(())
}
