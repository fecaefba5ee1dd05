"""The jobs that test guests on one host. Each returns what it has seen, for the table."""

import json
import re

from emulators import Amd, Failure, Intel

FLAWS = "/sys/devices/system/cpu/vulnerabilities"

# The mitigations that the guests' kernels can be made to use on a CPU that needs none. Each has its
# boot arguments, the guest's file that tells of it, and what that must then say.
MITIGATIONS = [
    ("spectre_v2=off", f"{FLAWS}/spectre_v2", "says:Vulnerable", (Amd, Intel)),
    ("spectre_v2=retpoline,generic", f"{FLAWS}/spectre_v2", "Mitigation: Retpolines", (Amd, Intel)),
    ("spectre_v2=retpoline,lfence", f"{FLAWS}/spectre_v2", "LFENCE", (Amd, Intel)),
    ("retbleed=force,unret", f"{FLAWS}/retbleed", "untrained return thunk", (Amd,)),
    ("retbleed=force,stuff spectre_v2=retpoline", f"{FLAWS}/retbleed", "Stuffing", (Intel,)),
    (
        "indirect_target_selection=force",
        f"{FLAWS}/indirect_target_selection",
        "Aligned",
        (Amd, Intel),
    ),
    ("pti=on", "/proc/cpuinfo", " pti", (Amd, Intel)),
]

BOOT_WITH = """
prebuilt=/opt/bellglass/lib/bellglass/prebuilt
work='mount -t sysfs s /sys; mount -t proc p /proc; sed s/^/says:/ {file}'
work="$work; seq 2000 | md5sum; dmesg; reboot -f"
arguments='console=ttyS0 quiet reboot=k panic=-1 acpi=force {arguments}'
cat >/tmp/vm.json <<JSON
{{
  "boot-source": {{
    "kernel_image_path": "$(ls $prebuilt/{kernel}/*-*/vmlinux)",
    "boot_args": "$arguments init=/bin/sh -- -c \\"$work\\""
  }},
  "machine-config": {{"vcpu_count": 2, "mem_size_mib": 128}},
  "drives": [{{
    "drive_id": "root", "path_on_host": "$(ls $prebuilt/minimal/*-*/image.erofs)",
    "is_root_device": true, "is_read_only": true
  }}]
}}
JSON
timeout 120 bellglass-vmm --no-api --config-file /tmp/vm.json >/tmp/guest.log 2>&1 || fail "$(cat /tmp/guest.log)"
grep -q "$(seq 2000 | md5sum)" /tmp/guest.log || fail "$(cat /tmp/guest.log)"
grep -E '^says:|WARNING: CPU|BUG:' /tmp/guest.log
"""

# Each vCPU writes to the disk and reads back past the page cache, until it is told to stop.
BUSY_GUEST = """
start_daemon
id=$(create_sandbox 2)
bellglass exec "$id" -- sh -c 'for cpu in 1 2; do taskset $cpu setsid sh -ec "
  until [ -e /dev/shm/stop ]; do
    head -c 262144 /dev/urandom >/dev/shm/data$cpu
    dd if=/dev/shm/data$cpu of=/root/data$cpu bs=4096 oflag=direct
    dd if=/root/data$cpu bs=16384 iflag=direct | cmp - /dev/shm/data$cpu
    echo >>/dev/shm/rounds$cpu
  done; touch /dev/shm/done$cpu" </dev/null >/dev/null 2>&1 & done'
head -c 1048576 /dev/urandom >/tmp/data
finish='touch /dev/shm/stop; cd /dev/shm
  timeout 60 sh -c "until [ -e done1 ] && [ -e done2 ]; do sleep 0.1; done" && cat rounds? | wc -l'
end=$(($(date +%s) + {seconds})) pauses=0
while [ "$(date +%s)" -lt $end ]; do
  bellglass exec "$id" -- cat </tmp/data | cmp - /tmp/data
  bellglass pause "$id" >/dev/null
  bellglass resume --timeout 3600 "$id" >/dev/null
  child=$(bellglass fork "$id")
  bellglass exec "$child" -- sh -c "$finish" >/dev/null || fail "a fork's vCPU has read wrong data, or hangs"
  bellglass kill "$child" >/dev/null
  pauses=$((pauses + 1))
done
rounds=$(bellglass exec "$id" -- sh -c "$finish") || fail "a vCPU has read wrong data, or hangs"
bellglass kill "$id" >/dev/null
stop_daemon
echo "2 vCPUs made $rounds rounds of I/O through $pauses pauses and $pauses forks"
"""

STRESS_SCENARIOS = ["transfers", "snapshots", "races", "commands", "kills"]


def self_test(host):
    """Runs `doctor --self-test` as an ordinary user, in a root that has no program of Debian's own."""
    command = "HOME=/state/user BELLGLASS_HOME=/state/user/home bellglass doctor --self-test --json"
    output = host.run(f"""
        mkdir -p /state/user
        chown user /state/user
        su user -c '{command}' 2>/tmp/progress || fail "$(cat /tmp/progress)"
    """)
    report = json.loads(output)["self_test"]
    facts = {fact["name"]: fact["value"] for fact in report["facts"]}
    checks = {check["name"]: check["detail"] for check in report["checks"]}
    register = re.search(r"(\w+) register", checks["pause"])[1]
    return f"{len(checks)} checks on Linux {facts['host kernel']}, with {facts['guest clock']} and {register}"


def mitigations(host):
    """Boots both guest kernels with each forced mitigation, which their speed patches must survive."""
    boots = 0
    for kernel in ["kernel", "full-kernel"]:
        for arguments, file, wanted, hosts in MITIGATIONS:
            if isinstance(host, hosts):
                said = host.run(BOOT_WITH.format(kernel=kernel, arguments=arguments, file=file))
                if wanted not in said or re.search("WARNING|BUG:", said):
                    raise Failure(f"with {arguments}, the {kernel} says: {said}")
                boots += 1
    return f"{boots} boots"


def hashing(host):
    """Checks a file's hash in the audit log, which the kernel computes with the CPU's SHA instructions if it has them."""
    work = "seq 200000 >/file; sha256sum </file | cut -c -64; grep -ow sha_ni /proc/cpuinfo || true"
    output = host.run(f"bellglass run --audit /tmp/hashing.jsonl -- sh -c '{work}'")
    digest, *flag = output.split()
    if f'"sha256":"{digest}"' not in host.run("cat /tmp/hashing.jsonl"):
        raise Failure(f"the log does not have the file's hash, {digest}")
    return "with SHA instructions" if flag else "without SHA instructions"


def moved_snapshot(host):
    """Resumes the sandbox that the last host has paused on this disk, and pauses it for the next."""
    return host.run("""
        start_daemon
        if [ -e /state/paused-sandbox ]; then
          read -r id kernel </state/paused-sandbox
          bellglass resume --timeout 3600 "$id" >/dev/null
          echo "resumed from Linux $kernel"
        else
          id=$(create_sandbox 2)
          mark "$id"
          echo "paused"
        fi
        check_mark "$id"
        bellglass pause "$id" >/dev/null
        echo "$id $(uname -r)" >/state/paused-sandbox
        stop_daemon
    """)


def stress(host, seconds):
    """Loads queues, pauses and snapshots on a host whose CPUs run at the same time."""
    outcome = host.run(BUSY_GUEST.format(seconds=seconds), limit=seconds + 900)
    for scenario in STRESS_SCENARIOS:
        command = f"bellglass-bench stress {scenario} --seconds {seconds} --on-emulated-host"
        print(host.run(f"TMPDIR=/state {command}", limit=seconds + 900), flush=True)
    return f"{outcome}, and {len(STRESS_SCENARIOS)} scenarios lost nothing"
