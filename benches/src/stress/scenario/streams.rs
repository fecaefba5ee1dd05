//! Bytes in and out: of commands, and over each of the guest's devices.

use std::io::{self, Read};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;

use crate::client::{Sandbox, receive};
use crate::stress::ledger::Mark;
use crate::stress::mock::{noise, sha256};
use crate::stress::requests::{Job, same};
use crate::stress::site::Site;

const LARGE: usize = 8 << 20;
const SMALL_FILES: usize = 40;

pub fn commands(site: &Site) -> Result<()> {
    let sandboxes = [site.create()?, site.create()?];
    site.pace.run_concurrently(sandboxes.iter().cycle().take(32), |sandbox, rng| {
        while site.pace.turn().is_some() {
            site.check(sandbox, &Job::random(rng))?;
            site.sample_daemon_memory()?;
        }
        Ok(())
    })?;
    Ok(())
}

pub fn transfers(site: &Site) -> Result<()> {
    let mut rng = site.pace.rng();
    let sandbox = site.create()?;
    while site.pace.turn().is_some() {
        let folder = format!("/{}", site.name());
        let mut files =
            Vec::from_iter((0..SMALL_FILES).map(|_| noise(rng.u64(..), rng.usize(..5000))));
        files.push(noise(rng.u64(..), LARGE));
        let path = |index| format!("{folder}/{index}");
        for (index, contents) in files.iter().enumerate() {
            site.write(&sandbox, &path(index), contents)?;
        }
        site.output_of(&sandbox, "sync; echo 1 >/proc/sys/vm/drop_caches")?;
        for (index, contents) in files.iter().enumerate() {
            same(&path(index), &read_slowly(site, &sandbox, &path(index), &mut rng)?, contents)?;
        }
        there_and_back(site, &sandbox, &folder, rng.u64(..))?;
        site.output_of(&sandbox, &format!("rm -r {folder}"))?;
        site.sample_daemon_memory()?;
    }
    let moved = site.pace.reached() * (LARGE >> 20) as u64;
    site.report(format!(
        "at least {moved} MiB each way, on each of vsock, the network and the disk"
    ));
    Ok(())
}

/// The guest fetches a file, and sends it back to be hashed.
fn there_and_back(site: &Site, sandbox: &Sandbox, folder: &str, seed: u64) -> Result<()> {
    let paths = [format!("/noise/{seed}/{LARGE}"), format!("/hash{folder}")];
    let [there, back] = &paths;
    let head =
        format!(r"PUT {back} HTTP/1.0\r\nHost: a.example.com\r\nContent-Length: {LARGE}\r\n\r\n");
    let script = format!(
        "cd {folder}; printf '{head}' >head; wget -qO body http://a.example.com{there} &&
        cat head body | nc a.example.com 80 | tail -n 1"
    );
    site.check(sandbox, &Job::printing(script, sha256(&noise(seed, LARGE))))?;
    paths.into_iter().for_each(|path| site.ledger.expect(Mark::Request { path }));
    Ok(())
}

fn read_slowly(site: &Site, sandbox: &Sandbox, path: &str, rng: &mut Rng) -> Result<Vec<u8>> {
    site.ledger.enter(Mark::File { operation: "read".into(), path: path.into() }, || {
        let stream =
            site.client().send(&format!("GET /files?path={path}"), &sandbox.headers(), b"")?;
        receive(Dawdler(stream, rng))
    })
}

/// Now and then it stops reading for a while.
struct Dawdler<'a, Stream>(Stream, &'a mut Rng);

impl<Stream: Read> Read for Dawdler<'_, Stream> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.1.u8(..) == 0 {
            thread::sleep(Duration::from_millis(500));
        }
        self.0.read(buffer)
    }
}
