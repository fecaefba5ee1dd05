//! A guest that never stops writing is paused, and carried on from snapshots of snapshots.

use anyhow::{Result, ensure};

use crate::stress::site::Site;
use crate::stress::tenant::Files;

const WRITER: &str = "(
    while echo $((count += 1)) >>/count; do
        [ $((count % 4)) = 0 ] && sync /count; usleep 50000
    done
) >/dev/null 2>&1 &";

/// Waits for the count to pass `$last`, and prints it if no number is missing from the disk.
const READER: &str = r#"
    until [ "$(tail -n 1 /count 2>&-)" -gt $last ] 2>&-; do usleep 50000; done
    echo 1 >/proc/sys/vm/drop_caches
    head -n "$(wc -l </count)" /count | awk 'NR != $0 { exit 1 } END { printf NR }'"#;

pub fn run(site: &Site) -> Result<()> {
    let mut rng = site.pace.rng();
    let mut sandbox = site.create()?;
    let mut files = Files::default();
    let mut last = 0_u64;
    let mut depth = 0;
    site.output_of(&sandbox, WRITER)?;
    while let Some(turn) = site.pace.turn() {
        files.add(site, &sandbox, &mut rng)?;
        if turn % 5 == 4 {
            let snapshot = site.save(&sandbox)?;
            site.kill(&sandbox.id)?;
            sandbox = site.restore(&snapshot)?;
            site.forget(&snapshot)?;
            depth += 1;
        } else {
            site.pause(&sandbox)?;
            site.connect(&sandbox.id)?;
        }
        files.check(site, &sandbox)?;
        let count = site.output_of(&sandbox, &format!("last={last}; {READER}"))?.parse()?;
        ensure!(count > last, "the guest's count went from {last} to {count}");
        last = count;
        site.sample_daemon_memory()?;
    }
    site.report(format!(
        "the chain is {depth} deep, and the guest counted to {last} without a gap"
    ));
    Ok(())
}
