"""The `fuzzkern` command."""

from __future__ import annotations

import sqlite3
import sys
from typing import Any

import click

import fuzzkern
from fuzzkern.cli import browse, common, fuzz, replay
from fuzzkern.errors import UsageError


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UsageError as error:
            common.say(f"error: {error}", err=True)
        except sqlite3.Error as error:
            common.say(f"error: cannot use the workdir's fuzzkern.db: {error}", err=True)
        except BrokenPipeError:
            raise
        except OSError as error:
            common.say(f"error: {error}", err=True)
        except KeyboardInterrupt:
            sys.exit(130)  # click would exit with 1, which means a finding.
        sys.exit(common.BROKEN)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(fuzzkern.__version__)
@common.workdir_option
def main(workdir: object) -> None:
    """Search for inputs on which a GPU kernel breaks its contract.

    Exit codes: 0 clean, 1 a finding, 2 wrong usage or a broken harness, 3 not tested.
    """


for command in (
    *(fuzz.run, fuzz.verify),
    *(browse.findings, browse.show, browse.status, browse.targets),
    *(replay.repro, replay.minimize, replay.export),
):
    main.add_command(command)
