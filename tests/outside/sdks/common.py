"""What the tests of the Python SDK share."""

import atexit
import functools
import os
import time
import unittest

from e2b import CommandExitException, Sandbox

# Without these the SDK would dial E2B's cloud.
assert os.environ["E2B_API_URL"].startswith("http://127.0.0.1:")
assert os.environ["E2B_SANDBOX_URL"] == os.environ["E2B_API_URL"]
assert os.environ["E2B_DOMAIN"] == "localhost"

# Every byte value, over several of the pieces that files and streams travel in.
BINARY = bytes(range(256)) * 1100 + b"\r\n--end"


@functools.cache
def shared():
    """One sandbox for all the tests that leave it running, since each takes seconds to start."""
    sandbox = Sandbox.create(
        "minimal",
        timeout=600,
        envs={"KEPT": "sandbox", "REPLACED": "sandbox"},
        network={"allow_out": ["api.example.com"]},
    )
    atexit.register(sandbox.kill)
    return sandbox


def eventually(probe):
    deadline = time.monotonic() + 90
    while not (found := probe()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.1)
    return found


def read_until(handle, wanted):
    """Reads a command's or a terminal's output until it holds `wanted`."""
    seen = ""
    for stdout, stderr, terminal in handle:
        seen += stdout or stderr or terminal.decode(errors="replace")
        if wanted in seen:
            return seen
    raise AssertionError(f"it ended without {wanted!r}: {seen!r}")


class Case(unittest.TestCase):
    maxDiff = None

    def sh(self, command, sandbox=None, **options):
        return (sandbox or shared()).commands.run(command, **options).stdout

    def failure(self, call, *arguments, **options):
        """The result of a command that must fail."""
        with self.assertRaises(CommandExitException) as caught:
            call(*arguments, **options)
        return caught.exception
