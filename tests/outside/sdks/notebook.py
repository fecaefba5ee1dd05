"""What the tests of `run_code` share."""

import atexit
import functools
import textwrap

from common import Case
from e2b_code_interpreter import Sandbox


@functools.cache
def shared():
    sandbox = Sandbox.create(
        timeout=1800,
        envs={"KEPT": "sandbox", "REPLACED": "sandbox"},
        network={"allow_out": ["api.example.com"]},
    )
    atexit.register(sandbox.kill)
    return sandbox


class Cells(Case):
    def cell(self, code, sandbox=None, **options):
        """One that must raise nothing."""
        execution = (sandbox or shared()).run_code(textwrap.dedent(code), **options)
        self.assertIsNone(execution.error)
        return execution

    def printed(self, code, **options):
        return "".join(self.cell(code, **options).logs.stdout)
