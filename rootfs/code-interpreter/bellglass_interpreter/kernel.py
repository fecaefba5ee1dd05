"""What runs in a kernel's own process: ipykernel, and our additions to it."""

import importlib
import json
import os
import random
import site
import sys
import time
from typing import Any

from ipykernel.kernelapp import IPKernelApp
from IPython.core.formatters import BaseFormatter
from traitlets.config import Config

from .fields import FIELDS, fields_of


class FieldsFormatter(BaseFormatter):  # type: ignore[misc]
    def __call__(self, value: object) -> str | None:
        try:
            fields = fields_of(value)
            return json.dumps(fields) if fields else None
        except Exception as error:
            print(f"bellglass: a result lacks its data: {error}", file=sys.stderr)
            return None


class Surroundings:
    """Gives each cell its variables, and each copy of the guest its own random numbers."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._host_name = ""
        self._lasting: dict[str, str] = {}
        self._covered: dict[str, str | None] = {}

    def enter(self, _cell: object) -> None:
        if self._host_name != (host_name := os.uname().nodename):
            self._host_name = host_name
            random.seed()
            if numpy_random := sys.modules.get("numpy.random"):
                numpy_random.seed()

        variables = self._kernel.get_parent()["metadata"]
        # Each is set once, so that a cell can change it for later ones.
        news = dict(variables["lasting"].items() - self._lasting.items())
        self._lasting |= news
        os.environ.update(news)
        paths = news.get("PYTHONPATH", "").split(os.pathsep)
        sys.path[:0] = [path for path in paths if path and path not in sys.path]
        self._covered = {name: os.environ.get(name) for name in variables["passing"]}
        os.environ.update(variables["passing"])
        time.tzset()
        # A command may have installed a package since the last cell.
        importlib.invalidate_caches()

    def leave(self, _outcome: object) -> None:
        while self._covered:
            name, value = self._covered.popitem()
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def run(connection_file: str) -> None:
    # Python leaves it out if it is missing at the start, as it is until pip's first use.
    if (own_packages := site.getusersitepackages()) not in sys.path:
        sys.path.insert(sys.path.index(site.getsitepackages()[0]), own_packages)
    sys.argv = ["ipykernel"]
    config = Config(HistoryManager={"enabled": False}, InteractiveShell={"colors": "NoColor"})
    app = IPKernelApp.instance(config=config, connection_file=connection_file)
    app.initialize([])
    display = app.shell.display_formatter
    display.formatters[FIELDS] = FieldsFormatter(parent=display)
    surroundings = Surroundings(app.kernel)
    app.shell.events.register("pre_run_cell", surroundings.enter)
    app.shell.events.register("post_run_cell", surroundings.leave)
    app.start()


if __name__ == "__main__":
    run(sys.argv[1])
