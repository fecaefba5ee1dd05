"""Runs jobs on the matrix of hosts, and prints a table of the results."""

import argparse
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import guests
import service
from emulators import Amd, Intel
from images import HERE, KERNELS, Packages, make_disk
from power import PowerCuts

JOBS = {
    "amd": "the self-test, forced mitigations and a moved snapshot, with AMD-V on each kernel",
    "intel": "the same with VT-x",
    "stress": "queues, pauses and snapshots on two CPUs",
    "systemd": "the .deb and its unit on Debian 12 and 13",
    "power": "power cuts and I/O errors",
}


class Matrix:
    def __init__(self, packages, options):
        self.packages, self.options = packages, options
        self.rows = []
        self.has_failed = False

    def record(self, host, job, work):
        """Does a job, and adds a row with its outcome, if it returns one."""
        print(f"{host}: {job}", flush=True)
        start = time.monotonic()
        try:
            outcome = work()
        except Exception:  # noqa: BLE001 - The other jobs must still run.
            traceback.print_exc(limit=-3)
            outcome, self.has_failed = "**Failed**", True
        print(
            f"  {outcome or 'The host has shut down'} ({time.monotonic() - start:.0f} s)",
            flush=True,
        )
        if outcome:
            self.rows.append(f"| {host} | {job} | {outcome} |")

    def vendor(self, name, emulator):
        # The kernels take turns on one disk, from the oldest, as on a host that is upgraded.
        disk = make_disk(self.packages.scratch / f"{emulator.__name__}.img")
        for kernel in self.options.kernel or KERNELS:
            label = f"{name}, {kernel}"

            def boot_and_test(kernel=kernel, label=label):
                with emulator(self.packages, kernel, disk) as host:
                    self.record(label, "Self-test", lambda: guests.self_test(host))
                    self.record(label, "Snapshot", lambda: guests.moved_snapshot(host))
                    if kernel == "6.12":
                        self.record(label, "Mitigations", lambda: guests.mitigations(host))
                        self.record(label, "Hashing", lambda: guests.hashing(host))
                    host.shut_down()

            self.record(label, "The host", boot_and_test)

    def amd(self):
        self.vendor("AMD-V", Amd)

    def intel(self):
        self.vendor("VT-x", Intel)

    def stress(self):
        def work():
            disk = make_disk(self.packages.scratch / "stress.img")
            with Amd(self.packages, "6.12", disk) as host:
                return guests.stress(host, self.options.seconds)

        self.record("AMD-V, 6.12", "Stress", work)

    def systemd(self):
        for kernel in ["6.1", "6.12"]:
            if kernel in (self.options.kernel or KERNELS):
                arguments = self.packages, kernel, KERNELS[kernel]
                self.record(f"AMD-V, {kernel}", "Unit", lambda it=arguments: service.run(*it))

    def power(self):
        cuts = PowerCuts(self.packages, self.options.seed)
        self.record("AMD-V, 6.12", "Power cuts", lambda: cuts.run(self.options.cuts))


def parse_options():
    parser = argparse.ArgumentParser(
        prog="tests/hosts/run",
        description=__doc__,
        epilog="jobs:\n" + "\n".join(f"  {name:9}{text}" for name, text in JOBS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("jobs", nargs="*", metavar="JOB", help="what to run (default: all)")
    add(
        "--packages",
        type=Path,
        metavar="FOLDER",
        help="the output of packaging/build (default: build it)",
    )
    add(
        "--kernel",
        choices=KERNELS,
        action="append",
        help="only this kernel, in amd, intel and systemd",
    )
    add("--seconds", type=int, default=60, help="the time of each stress scenario (default: 60)")
    add("--cuts", type=int, default=100, help="the number of power cuts (default: 100)")
    add("--seed", type=int, default=1, help="the seed of the power cuts (default: 1)")
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"there is no job {unknown.pop()}; the jobs are {', '.join(JOBS)}")
    return options


def main():
    options = parse_options()
    # An exception ends the emulators on its way out, which the default action would not.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    with tempfile.TemporaryDirectory(prefix="bellglass-hosts.") as scratch:
        folder = options.packages or Path(scratch, "packages")
        if not options.packages:
            subprocess.run([HERE / "../../packaging/build", folder], check=True)
        matrix = Matrix(Packages(folder, Path(scratch)), options)
        for job in options.jobs or JOBS:
            getattr(matrix, job)()
    print("\n| Host | Job | Result |\n|---|---|---|", *matrix.rows, sep="\n")
    return matrix.has_failed


if __name__ == "__main__":
    sys.exit(main())
