"""Parts the keywords of `fk.compare` into its own and the kernel's."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from fuzzkern.campaign.short_run import Budget
from fuzzkern.errors import UsageError
from fuzzkern.harness import checks
from fuzzkern.infer.arguments import signature_of
from fuzzkern.model.names import unknown
from fuzzkern.workers.settings import Settings

_DIRECT = ("seconds", "cases", "seed", "min_severity")
_TERMS = ("precision", "inplace", "out_dtype", "waive")
_SWITCHES = {"strict": False, "isolate": True}


@dataclass(frozen=True)
class Options:
    settings: Settings
    terms: Mapping[str, Any]
    """Arguments of `fk.target`, as plain data."""
    strict: bool
    isolate: bool


def parted(functions: Iterable[Any], keywords: Mapping[str, Any]) -> tuple[Options, dict[str, Any]]:
    """A keyword that the kernel's or the reference's signature names is theirs."""
    signatures = filter(None, map(signature_of, filter(callable, functions)))
    named = {name for signature in signatures for name in signature.parameters}
    theirs = dict(keywords)
    stated = theirs.pop("fuzzkern", {})
    if not isinstance(stated, Mapping):
        raise UsageError('fuzzkern= takes a dict of options, such as {"precision": "tf32"}')
    ours = {n: theirs.pop(n) for n in _DIRECT if n in theirs and n not in named} | dict(stated)
    for name in ours.keys() - (known := [*_DIRECT, "timeout", *_TERMS, *_SWITCHES]):
        raise UsageError(unknown("option of fk.compare", name, known))
    switches = {name: bool(ours.pop(name, default)) for name, default in _SWITCHES.items()}
    terms = {name: _plain(ours.pop(name)) for name in _TERMS if name in ours}
    if "inplace" in terms:
        terms["inplace"] = list(checks.listed(terms["inplace"]))
    return Options(Budget(**ours).settings(), terms, **switches), theirs


def _plain(value: Any) -> Any:
    """The value as JSON can hold it, with each torch dtype as its name."""
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [_plain(item) for item in value]
    return value if value is None else str(value).removeprefix("torch.")
