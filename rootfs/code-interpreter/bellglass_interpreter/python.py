"""Python's engine: a Jupyter kernel, as its client sees it."""

import json
import os
import re
import secrets
import select
import shutil
import tempfile
from pathlib import Path
from typing import Any

import zmq
from jupyter_client.session import Session

from .cell import Cell, Client, Died, Event
from .fields import FIELDS
from .nursery import Nursery
from .watch import Watch

FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
}
PORTS = {"shell_port": 1, "iopub_port": 2, "stdin_port": 3, "control_port": 4, "hb_port": 5}
COLOUR = re.compile(r"\x1b\[[\d;]*m")


class Python:
    def __init__(self, nursery: Nursery, folder: Path, cwd: str) -> None:
        self._folder = Path(tempfile.mkdtemp(dir=folder))
        key, address = secrets.token_hex(), str(self._folder / "socket")
        connection_file = self._folder / "connection.json"
        connection_file.write_text(
            json.dumps({"transport": "ipc", "ip": address, "key": key} | PORTS)
        )
        self.pid, self._pidfd = nursery.spawn(connection_file, cwd)
        self._session = Session(key=key.encode())
        self._shell = _connect(zmq.DEALER, f"{address}-{PORTS['shell_port']}")
        self._iopub = _connect(zmq.SUB, f"{address}-{PORTS['iopub_port']}")
        self._iopub.subscribe(b"")
        # What the kernel publishes before it has our subscription is lost.
        while not self._iopub.poll(0):
            self._request(Cell("pass", {}, {}), store_history=False)
            while not self._shell.poll(200):
                if select.select([self._pidfd], [], [], 0)[0]:
                    self.close()
                    raise Died
            self._shell.recv_multipart()
            self._iopub.poll(200)

    def run(self, cell: Cell, client: Client) -> None:
        request = self._request(cell, store_history=True)
        watch = Watch(self, self._pidfd, [self._iopub, self._shell], client)
        while True:
            for source in watch.ready():
                _, message = self._session.recv(source)
                if message["parent_header"].get("msg_id") != request["msg_id"]:
                    continue
                if message["content"].get("execution_state") == "idle":
                    return
                _relay(message["msg_type"], message["content"], client)

    def close(self) -> None:
        self._shell.close(linger=0)
        self._iopub.close(linger=0)
        os.close(self._pidfd)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _request(self, cell: Cell, store_history: bool) -> Any:
        content = {"code": cell.code, "store_history": store_history}
        content |= {"silent": False, "allow_stdin": False, "stop_on_error": False}
        variables = {"lasting": cell.lasting, "passing": cell.passing}
        return self._session.send(self._shell, "execute_request", content, metadata=variables)


def _connect(kind: int, path: str) -> Any:
    socket = zmq.Context.instance().socket(kind)
    # With a limit, the kernel would drop output that a slow client has not taken.
    socket.rcvhwm = 0
    socket.reconnect_ivl = 20
    socket.connect(f"ipc://{path}")
    return socket


def _relay(kind: str, content: dict[str, Any], client: Client) -> None:
    match kind:
        case "execute_input":
            count = content["execution_count"]
            client.send({"type": "number_of_executions", "execution_count": count})
        case "stream":
            client.print(content["name"], content["text"])
        case "execute_result" | "display_data" | "update_display_data" if content["data"]:
            client.send(_result(content["data"]) | {"is_main_result": kind == "execute_result"})
        case "error":
            traceback = COLOUR.sub("", "\n".join(content["traceback"]))
            client.fail(content["ename"], content["evalue"], traceback)


def _result(bundle: dict[str, Any]) -> Event:
    fields: Event = json.loads(bundle.pop(FIELDS, "{}"))
    known = {field: bundle.pop(kind) for kind, field in FORMATS.items() if kind in bundle}
    for field in known.keys() & {"png", "jpeg", "pdf"}:
        known[field] = str(known[field]).strip()
    return {"type": "result"} | known | fields | ({"extra": bundle} if bundle else {})
