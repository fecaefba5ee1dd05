"""Bash's engine: one shell, which sources each cell."""

import codecs
import fcntl
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from .cell import Cell, Client
from .watch import Watch

# Bash cannot set any other.
NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)


class Bash:
    def __init__(self, folder: Path, cwd: str) -> None:
        self._folder = Path(tempfile.mkdtemp(dir=folder))
        self._lasting: dict[str, str] = {}
        self._count = 0
        # We keep every end, so that no pipe is ever at its end.
        self._pipes = orders, stdout, stderr, status = [os.pipe() for _ in range(4)]
        self._process = subprocess.Popen(
            ["bash"],
            cwd=cwd,
            stdin=orders[0],
            stdout=stdout[1],
            stderr=stderr[1],
            pass_fds=[status[1]],
            start_new_session=True,
        )
        self.pid = self._process.pid
        self._pidfd = os.pidfd_open(self.pid)
        self._say("trap 'return 130 2>/dev/null' INT")

    def run(self, cell: Cell, client: Client) -> None:
        _, (stdout, _), (stderr, _), (status, report) = self._pipes
        if odd := [name for name in cell.lasting | cell.passing if not NAME.fullmatch(name)]:
            return client.fail("ValueError", f"bash cannot have a variable named {odd[0]!r}")
        news = dict(cell.lasting.items() - self._lasting.items())
        self._lasting |= news
        self._count += 1
        client.send({"type": "number_of_executions", "execution_count": self._count})
        script = self._folder / "cell"
        script.write_text(cell.code, errors="replace")
        # In a file, since the pipe to a shell that has died could fill.
        order = self._folder / "order"
        order.write_text(
            (f"export {_assignments(news)}\n" if news else "")
            + f"{_assignments(cell.passing)} source {shlex.quote(str(script))} {report}>&-",
            errors="replace",
        )
        self._say(f"source {shlex.quote(str(order))} </dev/null\necho $? >&{report}")

        streams = {stdout: "stdout", stderr: "stderr"}
        decoders = {pipe: codecs.getincrementaldecoder("utf-8")("replace") for pipe in streams}
        watch = Watch(self, self._pidfd, [stdout, stderr, status], client)
        while True:
            ready = watch.ready()
            # One read empties a pipe, so nothing from before the status stays behind.
            for pipe in streams.keys() & ready:
                output = os.read(pipe, fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ))
                client.print(streams[pipe], decoders[pipe].decode(output))
            if status in ready:
                break
        if code := int(os.read(status, 16)):
            client.fail("ExitStatus", str(code))

    def close(self) -> None:
        self._process.wait()
        for descriptor in self._pidfd, *(end for pipe in self._pipes for end in pipe):
            os.close(descriptor)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _say(self, line: str) -> None:
        os.write(self._pipes[0][1], f"{line}\n".encode())


def _assignments(variables: dict[str, str]) -> str:
    return " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
