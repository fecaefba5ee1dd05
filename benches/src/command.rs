//! What follows every start: one command, and the VMM's end.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use bellglass_sandbox::protocol::{Event, Exec, Exit, Request};

use crate::memory::resident_beside_guest_kib;
use crate::sample::Sample;
use crate::vm::{Recipe, Vm};

/// Returns the VM's age when the command had exited.
pub fn run(vm: &Vm, sample: &mut Sample) -> Result<Duration> {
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
    Ok(exited)
}

pub fn run_and_end(vm: &mut Vm, recipe: &Recipe, sample: &mut Sample) -> Result<()> {
    let exited = run(vm, sample)?;
    // The clock stands still while memory is counted.
    let resident = resident_beside_guest_kib(vm.pid(), recipe.memory_mib);
    let killed = Instant::now();
    vm.kill()?;
    sample.time("reaped", exited + killed.elapsed());
    sample.size("resident beside guest RAM", resident?);
    Ok(())
}
