"""A sandbox's life, from create to kill, and who may see it."""

import os
from datetime import UTC, datetime, timedelta

from common import BINARY, Case, eventually, read_until, shared
from e2b import (
    AuthenticationException,
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxNotRunningException,
    SandboxQuery,
    SandboxState,
)

METADATA = {"a b": "c&d=é%20+", "team": "red"}


def listed(order=None, **query):
    found = Sandbox.list(SandboxQuery(**query), order=order).next_items()
    return [info.sandbox_id for info in found]


class Life(Case):
    def test_from_create_to_kill(self):
        # The steps share one sandbox, since each start takes seconds.
        older = shared().sandbox_id
        sandbox = self.create()
        self.check_listing(older, sandbox.sandbox_id)
        self.check_deadline(sandbox)
        self.check_metrics(sandbox)
        self.check_pause_and_resume(sandbox)
        self.check_fork(sandbox)
        self.check_kill(sandbox)

    def create(self):
        options = {
            "timeout": 500,
            "metadata": METADATA,
            "envs": {"KEPT": "yes"},
            "cpu_count": 2,
            "memory_mb": 192,
            "allow_internet_access": False,
            "lifecycle": {"on_timeout": "pause"},
            "idempotency_key": "only-once",
        }
        sandbox = Sandbox.create("minimal", **options)
        self.addCleanup(sandbox.kill)
        self.assertEqual(Sandbox.create("minimal", **options).sandbox_id, sandbox.sandbox_id)

        info = sandbox.get_info()
        self.assertEqual((info.template_id, info.state), ("minimal", SandboxState.RUNNING))
        self.assertEqual((info.cpu_count, info.memory_mb, info.metadata), (2, 192, METADATA))
        self.assertEqual(info.lifecycle["on_timeout"], "pause")
        self.assertIs(info.allow_internet_access, False)
        self.assertAlmostEqual((info.end_at - info.started_at).total_seconds(), 500, delta=60)
        cpus, memory = self.sh("nproc; free -m | awk '/Mem/ {print $2}'", sandbox).split()
        self.assertEqual(cpus, "2")
        self.assertIn(int(memory), range(129, 193))
        self.check_offline(sandbox)
        return sandbox

    def check_offline(self, sandbox):
        self.failure(self.sh, "wget -qO- http://api.example.com/", sandbox)

    def check_listing(self, older, newer):
        self.assertEqual(listed(), [newer, older])
        self.assertEqual(listed(order="asc"), [older, newer])
        self.assertEqual(listed(metadata=METADATA), [newer])
        self.assertEqual(listed(metadata=METADATA | {"team": "blue"}), [])
        self.assertEqual(listed(template="minimal"), [newer, older])
        self.assertEqual(listed(template="base"), [])
        self.assertEqual(listed(state=[SandboxState.PAUSED]), [])
        just_after = Sandbox.get_info(older).started_at + timedelta(milliseconds=1)
        self.assertEqual(listed(started_after=just_after), [newer])

        pages = Sandbox.list(limit=1)
        for expected in [newer, older]:
            self.assertEqual([info.sandbox_id for info in pages.next_items()], [expected])
        self.assertFalse(pages.has_next)

    def check_deadline(self, sandbox):
        for change, seconds, expected in [
            (sandbox.set_timeout, 1000, 1000),
            (sandbox.set_timeout, 400, 400),
            (sandbox.connect, 700, 700),
            (sandbox.connect, 100, 700),
        ]:
            change(seconds)
            left = sandbox.get_info().end_at - datetime.now(UTC)
            self.assertAlmostEqual(left.total_seconds(), expected, delta=60)

    def check_metrics(self, sandbox):
        before = sandbox.get_metrics()[-1]
        self.assertEqual(before.cpu_count, 2)
        self.assertIn(before.mem_total >> 20, range(129, 193))
        script = "head -c 8000000 /dev/zero >/root/big; sync; while :; do :; done"
        spinner = sandbox.commands.run(script, background=True)

        def shows_it():
            last = sandbox.get_metrics()[-1]
            return last.disk_used >= before.disk_used + 8_000_000 and last.cpu_used_pct > 40

        eventually(shows_it)
        spinner.kill()
        # The bound is in whole seconds, and one second can have two samples.
        earlier = sandbox.get_metrics(end=before.timestamp)
        self.assertIn(before, earlier)
        self.assertEqual(int(earlier[-1].timestamp.timestamp()), int(before.timestamp.timestamp()))
        self.assertEqual(sandbox.get_metrics(start=datetime.now(UTC) + timedelta(hours=1)), [])

    def check_pause_and_resume(self, sandbox):
        sandbox.files.write("/root/note", "acknowledged")
        script = "echo ready; read word; echo $KEPT $word"
        waiter = sandbox.commands.run(script, background=True, stdin=True, timeout=0)
        read_until(waiter, "ready")
        waiter.disconnect()

        sandbox.set_timeout(1)
        eventually(lambda: sandbox.get_info().state == SandboxState.PAUSED)
        self.assertEqual(listed(state=[SandboxState.PAUSED]), [sandbox.sandbox_id])
        self.assertFalse(sandbox.is_running())
        self.assertFalse(sandbox.pause())
        self.assertRaises(SandboxNotRunningException, self.sh, "true", sandbox)

        Sandbox.connect(sandbox.sandbox_id)
        self.assertTrue(sandbox.is_running())
        self.assertEqual(sandbox.files.read("/root/note"), "acknowledged")
        self.assertEqual([it.pid for it in sandbox.commands.list()], [waiter.pid])
        waiter = sandbox.commands.connect(waiter.pid)
        sandbox.commands.send_stdin(waiter.pid, "again\n")
        self.assertEqual(waiter.wait().stdout, "yes again\n")
        self.check_offline(sandbox)

    def check_fork(self, parent):
        [child] = parent.fork()
        self.assertIsInstance(child, Sandbox)
        with child:
            self.assertNotEqual(child.sandbox_id, parent.sandbox_id)
            script = "echo $KEPT; cat note; echo changed >note"
            self.assertEqual(self.sh(script, child), "yes\nacknowledged")
            self.assertEqual(parent.files.read("/root/note"), "acknowledged")
            self.check_offline(child)

    def check_kill(self, sandbox):
        sleeper = sandbox.commands.run("sleep 600", background=True)
        self.assertTrue(sandbox.kill())
        self.assertRaises(SandboxNotRunningException, sleeper.wait)
        self.assertFalse(sandbox.kill())
        self.assertFalse(sandbox.is_running())
        self.assertNotIn(sandbox.sandbox_id, listed())
        for call in [sandbox.get_info, sandbox.connect, sandbox.pause, sandbox.fork]:
            self.assertRaises(SandboxNotFoundException, call)
        self.assertRaises(SandboxNotFoundException, sandbox.set_timeout, 60)
        self.assertRaises(SandboxNotRunningException, sandbox.files.read, "/root/note")
        # A refusal that overtakes its request's body must not break the connection.
        refusal = SandboxNotRunningException, "^the sandbox .* was not found"
        for _ in range(100):
            self.assertRaisesRegex(*refusal, self.sh, "true", sandbox)
            self.assertRaisesRegex(*refusal, sandbox.files.write, "/root/note", BINARY)


class Access(Case):
    def test_a_wrong_key_is_refused(self):
        with self.assertRaises(AuthenticationException):
            Sandbox.create("minimal", api_key="e2b_" + "0" * 40)

    def test_another_project_finds_nothing(self):
        ours, theirs = shared().sandbox_id, {"api_key": os.environ["NEIGHBOURS_KEY"]}
        self.assertEqual(Sandbox.list(**theirs).next_items(), [])
        for call in [Sandbox.get_info, Sandbox.connect, Sandbox.pause, Sandbox.fork]:
            self.assertRaises(SandboxNotFoundException, call, ours, **theirs)
        self.assertFalse(Sandbox.kill(ours, **theirs))
        self.assertTrue(shared().is_running())

    def test_an_unknown_template_is_named(self):
        with self.assertRaisesRegex(SandboxException, "^404: .*no-such-template"):
            Sandbox.create("no-such-template")
