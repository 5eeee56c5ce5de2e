"""Runs commands in the test's process on a zygote that has already imported torch."""

import contextlib
import gc
import os
import signal
from unittest import mock

from click.testing import CliRunner

from fuzzkern.cli.main import main
from fuzzkern.workers import zygotes
from tests.support import ROOT, Cli

ABOUT_START_UP = {"doctor", "resources", "--ray"}
"""Commands and options that start processes of their own kind, and so are run for real."""


@contextlib.contextmanager
def reusing(zygote, devices=("cpu",)):
    """Makes `start_zygote` give this zygote for those devices, and leave it running."""
    start = zygotes._Root

    def root(device):
        return zygote._root if device in devices else start(device)

    with mock.patch.object(zygotes, "_Root", root), mock.patch.object(zygote._root, "close"):
        yield


def invoke(zygote, arguments):
    """Returns click's result, and undoes what a command does to its process. Needs no GPU."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        with reusing(zygote, ("cpu", "auto")), contextlib.chdir(ROOT):
            return CliRunner().invoke(main, arguments, prog_name="fuzzkern", catch_exceptions=False)
    finally:
        gc.enable()
        for number, handler in handlers.items():
            signal.signal(number, handler)


class WarmCli(Cli):
    """A `Cli` that saves the start of a zygote. Kernels still run in fresh worker processes.

    A running zygote cannot see a change to the environment, so after one, commands run for real.
    """

    def __init__(self, workdir, zygote, usual_environment):
        super().__init__(workdir)
        self._zygote, self._usual_environment = zygote, usual_environment

    def __call__(self, *arguments, code=0):
        words = [*map(str, arguments), "--workdir", self.workdir]
        changed = {name for name, _ in os.environ.items() ^ self._usual_environment.items()}
        if changed - {"PYTEST_CURRENT_TEST"} or ABOUT_START_UP.intersection(words):
            return super().__call__(*arguments, code=code)
        done = invoke(self._zygote, words)
        assert done.exit_code == code, done.output
        assert "Traceback" not in done.stderr
        return done.stdout + done.stderr
