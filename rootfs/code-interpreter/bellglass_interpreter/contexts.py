"""Contexts: each has a language, a folder, and an engine that holds its state."""

import functools
import os
import secrets
import select
import signal
import threading
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path

from .bash import Bash
from .cell import Cell, Client, Died, Engine, signal_group
from .nursery import Nursery
from .python import Python

MOST_CONTEXTS = 32


class Refusal(Exception):
    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


class Context:
    def __init__(self, name: str, language: str, cwd: str, start: Callable[[str], Engine]) -> None:
        self.description = {"id": name, "language": language, "cwd": cwd}
        self._start = functools.partial(start, cwd)
        self._engine: Engine | None = None
        self._is_removed = False
        self._turn = threading.Lock()

    def run(self, cell: Cell, client: Client) -> None:
        """Waits for the cells before it, unless the client leaves."""
        while not self._turn.acquire(timeout=1):
            if _has_left(client):
                return
        try:
            if self._is_removed:
                client.fail("ContextRemoved", "the context was removed before the cell's turn")
            elif not _has_left(client):
                self._engine = self._engine or self._start()
                client.send({"type": "started", "pid": self._engine.pid})
                self._engine.run(cell, client)
        except Died:
            self._discard()
            client.fail(
                "ContextRestarted",
                "the context's process exited, ran out of memory or was killed. "
                "The next cell starts with no state",
            )
        except OSError as error:
            self._discard()
            client.fail("ContextFailed", str(error))
        finally:
            self._turn.release()

    def restart(self) -> None:
        self._kill()
        with self._turn:
            self._discard()
            if not self._is_removed:
                self._engine = self._start()

    def remove(self) -> None:
        self._is_removed = True
        self.restart()

    def _kill(self) -> None:
        if engine := self._engine:
            signal_group(engine, signal.SIGKILL)

    def _discard(self) -> None:
        self._kill()
        if engine := self._engine:
            self._engine = None
            engine.close()


class Contexts:
    def __init__(self, nursery: Nursery, folder: Path, home: str) -> None:
        self._home = home
        self._engines: dict[str, Callable[[str], Engine]] = {
            "python": lambda cwd: Python(nursery, folder, cwd),
            "bash": lambda cwd: Bash(folder, cwd),
        }
        self._all: dict[str, Context] = {}
        self._changing = threading.RLock()

    def default(self, language: str) -> Context:
        """The one whose id is the language's name. It is made at its first use."""
        with self._changing:
            context = self._all.get(language) if language in self._engines else None
            return context or self._add(language, language, self._home)

    def create(self, language: str, cwd: str) -> Context:
        cwd = os.path.normpath(os.path.join(self._home, cwd))
        if not (os.path.isdir(cwd) and os.access(cwd, os.X_OK)):
            raise Refusal(HTTPStatus.BAD_REQUEST, f"cwd: {cwd} is no folder that can be entered")
        context = self._add(f"{language}-{secrets.token_hex(8)}", language, cwd)
        try:
            context.restart()
        except Exception:
            self.remove(context.description["id"])
            raise
        return context

    def find(self, name: str) -> Context:
        if context := self._all.get(name):
            return context
        raise Refusal(HTTPStatus.NOT_FOUND, f"there is no context {name!r}")

    def remove(self, name: str) -> None:
        with self._changing:
            context = self.find(name)
            del self._all[name]
        context.remove()

    def describe(self) -> list[dict[str, str]]:
        with self._changing:
            return [context.description for context in self._all.values()]

    def _add(self, name: str, language: str, cwd: str) -> Context:
        if language not in self._engines:
            message = f"the language {language!r} is not supported: use python or bash"
            raise Refusal(HTTPStatus.NOT_IMPLEMENTED, message)
        with self._changing:
            if len(self._all) >= MOST_CONTEXTS:
                message = f"a sandbox may have {MOST_CONTEXTS} contexts: remove one first"
                raise Refusal(HTTPStatus.CONFLICT, message)
            self._all[name] = Context(name, language, cwd, self._engines[language])
            return self._all[name]


def _has_left(client: Client) -> bool:
    poller = select.poll()
    poller.register(client, select.POLLIN)
    return bool(poller.poll(0))
