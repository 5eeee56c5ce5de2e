"""Collects the targets in test files, and fuzzes each for a short budget. See docs/pytest.md.

Every pytest run loads this where fuzzkern is installed, so the engine is imported only on use.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from fuzzkern import api
from fuzzkern.errors import UsageError
from fuzzkern.harness.locate import sources_of
from fuzzkern.harness.target import Target
from fuzzkern.model.names import unknown

if TYPE_CHECKING:
    from fuzzkern.report.outcome import Outcome
    from fuzzkern.workers.zygotes import Zygote

_SETTINGS: dict[str, tuple[Callable[[str], Any], str]] = {
    "seconds": (float, "time to fuzz each target (default: 10, unless cases are given)"),
    "cases": (int, "cases to run on each target"),
    "seed": (int, "with a number of cases, repeats a run (default: a new one each time)"),
    "device": (str, "auto, cpu, cuda or cuda:N (default: auto)"),
    "workdir": (Path, "holds findings and corpus (default: $FUZZKERN_WORKDIR, or ROOTDIR/crashes)"),
    "timeout": (float, "seconds for one call of a kernel (default: 10)"),
    "arch": (str, "also compile for these architectures, such as sm_90,sm_100"),
    "min_severity": (str, "minor (the default), major or critical: lesser findings fail no test"),
    "collect": (str, "defined (the default), named (only targets named as tests are) or none"),
}
_LIMITS = {"seconds", "cases"}
_ZYGOTES = pytest.StashKey[dict[str, "Zygote"]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("fuzzkern", "fuzzing the fuzzkern targets in test files")
    for name, (kind, meaning) in _SETTINGS.items():
        option = f"--fuzzkern-{name.replace('_', '-')}"
        group.addoption(option, type=kind, metavar=name.upper(), help=meaning)
        # A TOML file holds real numbers, which pytest refuses unless told to expect them.
        is_number = kind in (int, float) and pytest.version_tuple[:2] >= (8, 4)
        ini_type: Any = kind.__name__ if is_number else None
        parser.addini(f"fuzzkern_{name}", meaning, ini_type, default=None)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "fuzzkern(seconds, cases, seed, device, timeout, arch, min_severity): a fuzzed target",
    )
    if (mode := _mode(config)) not in (modes := ("defined", "named", "none")):
        raise pytest.UsageError(unknown("fuzzkern_collect", mode, modes))


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(
    collector: pytest.Module | pytest.Class, name: str, obj: object
) -> list[pytest.Item] | None:
    if type(obj) is not Target:
        return None
    # Never None from here on: pytest would take the kernel's parameters for fixtures.
    names = [alias for alias, value in vars(collector.obj).items() if value is obj] or [name]
    tests = [alias for alias in names if collector.funcnamefilter(alias)]
    is_here = isinstance(collector, pytest.Module) and _is_same_file(obj.file, collector.path)
    if is_here and _mode(collector.config) == "defined":
        tests += [alias for alias in names if not alias.startswith("_")]
    if _mode(collector.config) == "none" or tests[:1] != [name]:
        return []
    if not getattr(obj, "__test__", True):
        return []
    return [TargetItem.from_parent(collector, name=name, target=obj)]


class TargetItem(pytest.Function):
    """A function, so that autouse fixtures and marks apply as they do to any test."""

    def __init__(self, *, target: Target, **arguments: Any) -> None:
        def stand_in(*instance: object) -> None: ...

        marks = [*getattr(target.kernel, "pytestmark", ()), *getattr(target, "pytestmark", ())]
        vars(stand_in)["pytestmark"] = [*marks, pytest.mark.fuzzkern.mark]
        super().__init__(callobj=stand_in, **arguments)
        self._target = target

    def reportinfo(self) -> tuple[Path, int, str]:
        is_here = _is_same_file(self._target.file, self.path)
        return self.path, self._target.line - 1 if is_here else 0, self.name

    def runtest(self) -> None:
        try:
            outcome = self._fuzz()
        except UsageError as error:
            from fuzzkern.report.text import safe

            raise pytest.fail.Exception(safe(error), pytrace=False) from None
        if not outcome.passed:
            pytest.fail(str(outcome), pytrace=False)
        self.add_report_section("call", "fuzzkern", str(outcome))

    def _fuzz(self) -> Outcome:
        from fuzzkern.campaign.short_run import Budget, default_workdir

        if any(mark.name == "parametrize" for mark in self.own_markers):
            raise UsageError("a target takes no parameters; vary them with fk.choice in its inputs")
        given = self._settings()
        device = given.pop("device", "auto")
        workdir = given.pop("workdir", default_workdir(self.config.rootpath))
        settings, sources = Budget(max_findings=1, **given).settings(), sources_of(self._target)
        folder = self.config.invocation_params.dir / workdir.expanduser()
        return api.fuzz_from(_zygote(self.config, device), sources, settings, folder)

    def _settings(self) -> dict[str, Any]:
        """An option overrides a mark, and a mark the ini file."""
        names = _SETTINGS.keys() - {"collect"}
        layers = [{name: _ini(self.config, name) for name in names}]
        for mark in reversed(list(self.iter_markers("fuzzkern"))):
            if mark.args:
                raise UsageError("the fuzzkern mark takes keywords only, such as seconds=5")
            for name in mark.kwargs.keys() - (known := sorted(names - {"workdir"})):
                raise UsageError(unknown("argument of the fuzzkern mark", name, known))
            layers.append(dict(mark.kwargs))
        layers.append({name: self.config.getoption(f"fuzzkern_{name}") for name in names})
        settings: dict[str, Any] = {}
        for layer in layers:
            given = {name: value for name, value in layer.items() if value is not None}
            if given.keys() & _LIMITS:  # Or a longer time would still end at the ini file's cases.
                settings = {name: settings[name] for name in settings.keys() - _LIMITS}
            settings |= given
        return settings


def _ini(config: pytest.Config, name: str) -> Any:
    key = f"fuzzkern_{name}"
    try:
        given = config.getini(key)
        value = None if given in (None, "") else _SETTINGS[name][0](given)
    except (TypeError, ValueError, pytest.UsageError) as error:
        raise UsageError(f"{key} in pytest's configuration: {error}") from None
    return config.rootpath / value.expanduser() if isinstance(value, Path) else value


def _mode(config: pytest.Config) -> str:
    return config.getoption("fuzzkern_collect") or config.getini("fuzzkern_collect") or "defined"


def _is_same_file(first: str, second: Path) -> bool:
    return os.path.realpath(first) == os.path.realpath(second)


def _zygote(config: pytest.Config, device: str) -> Zygote:
    """Returns the session's zygote for the device, since each takes seconds to import torch."""
    from fuzzkern.workers.zygotes import start_zygote

    started = config.stash.setdefault(_ZYGOTES, {})
    if device not in started:
        stack = contextlib.ExitStack()
        config.add_cleanup(stack.close)
        started[device] = stack.enter_context(start_zygote(device))
    return started[device]
