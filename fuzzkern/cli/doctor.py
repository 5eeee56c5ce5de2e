"""`doctor`: whether this box can fuzz."""

from __future__ import annotations

import sys
from dataclasses import asdict

import click

from fuzzkern.backends.devices import check_name
from fuzzkern.cli import common
from fuzzkern.report.text import table
from fuzzkern.store.workdir import Workdir


@click.command()
@common.device_option
@common.json_option
@common.workdir_option
def doctor(device: str, as_json: bool, workdir: Workdir) -> None:
    """Check versions, devices, instrumentation and disk. Exits with 2 if a check fails."""
    from fuzzkern.doctor import host as checkup
    from fuzzkern.doctor.devices import check_devices

    check_name(device)
    devices = check_devices(device)
    checks = [
        checkup.versions(),
        checkup.compiler(needed=devices[0].name.startswith("cuda")),
        checkup.atheris(),
        checkup.cache(),
        checkup.workdir(workdir.path),
        checkup.database(workdir.path / "fuzzkern.db"),
        checkup.disk(workdir.path),
        *devices,
    ]
    passed = all(own.status != "fail" for own in checks)
    if as_json:
        common.say_json({"passed": passed, "checks": [asdict(own) for own in checks]})
    else:
        rows = []
        for own in checks:
            rows.append((own.name, own.status.replace("fail", "FAIL"), own.detail))
            rows += [("", "", f"-> {own.advice}")] if own.advice else []
        common.say(table(("CHECK", "RESULT", ""), rows))
    sys.exit(common.CLEAN if passed else common.BROKEN)
