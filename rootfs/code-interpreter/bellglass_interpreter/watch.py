"""Waits for an engine's output, while minding its death and its client."""

import signal
import time
from typing import Any

import zmq

from .cell import Client, Died, Engine, signal_group

# In seconds. A cell that outlasts the first after its client has left loses its engine.
GRACE = 30
BETWEEN_INTERRUPTS = 10


class Watch:
    def __init__(self, engine: Engine, pidfd: int, sources: list[Any], client: Client) -> None:
        self._engine, self._pidfd, self._client = engine, pidfd, client.fileno()
        self._sources = sources
        self._deadline: float | None = None
        self._interrupt_at = 0.0
        self._poller = zmq.Poller()
        for source in *sources, pidfd, self._client:
            self._poller.register(source, zmq.POLLIN)

    def ready(self) -> list[Any]:
        """The sources that can be read. There is at least one."""
        while True:
            if self._deadline and time.monotonic() >= self._deadline:
                raise Died
            ready = dict(self._poller.poll(1000 if self._deadline else None))
            if self._client in ready:
                self._poller.unregister(self._client)
                self._deadline = time.monotonic() + GRACE
            # An engine ignores an interrupt that comes before it has begun the cell.
            if self._deadline and time.monotonic() >= self._interrupt_at:
                self._interrupt_at = time.monotonic() + BETWEEN_INTERRUPTS
                signal_group(self._engine, signal.SIGINT)
            if sources := [source for source in self._sources if source in ready]:
                return sources
            if self._pidfd in ready:
                raise Died
