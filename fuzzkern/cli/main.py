"""The `fuzzkern` command."""

from __future__ import annotations

from fuzzkern.cli.startup import INTERRUPTED, ExitOnInterrupt

with ExitOnInterrupt():
    import os
    import sqlite3
    import sys
    import traceback
    from typing import Any

    import click

    import fuzzkern
    from fuzzkern.cli import (
        audit,
        browse,
        common,
        doctor,
        init,
        life,
        replay,
        report,
        resources,
        run,
        strength,
        verify,
    )
    from fuzzkern.errors import InternalError, UsageError
    from fuzzkern.report.text import safe
    from fuzzkern.workers.launcher import MachineTrouble


class _Commands(click.Group):
    def main(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().main(*args, **kwargs)
        except KeyboardInterrupt:
            sys.exit(INTERRUPTED)

    def make_context(self, *args: Any, **kwargs: Any) -> click.Context:
        with ExitOnInterrupt():
            return super().make_context(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UsageError as error:
            common.say(f"error: {error}", err=True)
        except InternalError as error:
            common.say(f"error: {error}", err=True)
            sys.exit(os.EX_SOFTWARE)
        except MachineTrouble as trouble:
            common.say(f"error: the machine is at fault, and not a kernel: {trouble}", err=True)
            sys.exit(common.UNJUDGED)
        except sqlite3.Error as error:
            common.say(f"error: cannot use the workdir's fuzzkern.db: {error}", err=True)
        except BrokenPipeError:
            raise
        except OSError as error:
            common.say(f"error: {error}", err=True)
        except KeyboardInterrupt:
            sys.exit(INTERRUPTED)  # click would exit with 1, which means a finding.
        except click.ClickException as error:
            vars(error)["message"] = safe(error.message)  # Some repeat what was typed, as it is.
            raise
        except click.exceptions.Exit:
            raise
        except Exception:
            common.say(traceback.format_exc(), err=True)
            sys.exit(os.EX_SOFTWARE)  # Python too would exit with 1.
        sys.exit(common.BROKEN)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(fuzzkern.__version__)
@common.workdir_option
def main(workdir: object) -> None:
    """Search for inputs on which a GPU kernel breaks its contract.

    Exit codes: 0 clean, 1 a finding, 2 wrong usage or a broken harness, 3 not tested.
    """


for command in (
    *(run.run, verify.verify, audit.audit, resources.resources, strength.strength),
    *(browse.findings, browse.show, browse.status, browse.targets, report.report),
    *(replay.repro, replay.minimize, replay.export),
    *(life.triage, life.recheck, life.merge),
    *(init.init, doctor.doctor),
):
    main.add_command(command)
