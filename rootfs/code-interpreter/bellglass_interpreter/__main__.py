"""Listens on the port that is its argument, once the first kernel is ready."""

import os
import signal
import sys
import tempfile
from pathlib import Path

from .contexts import Contexts
from .nursery import Nursery
from .server import Server

# If it were ignored here, as after `&`, no shell of ours could trap it.
signal.signal(signal.SIGINT, signal.default_int_handler)
nursery = Nursery()
contexts = Contexts(nursery, Path(tempfile.mkdtemp(prefix=".interpreter-")), os.getcwd())
contexts.default("python").restart()
# With no interval, an idle guest stays asleep.
Server(int(sys.argv[1]), contexts).serve_forever(poll_interval=24 * 3600)
