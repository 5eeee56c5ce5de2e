"""Chooses what drives the search: atheris wherever it imports, or else the built-in engine."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import FunctionType

from fuzzkern.fuzzer.builtin_engine import BuiltinEngine
from fuzzkern.fuzzer.feedback import Engine


def _choose() -> tuple[Callable[[Iterable[FunctionType]], Engine], str]:
    try:
        import atheris  # noqa: F401
    except (ImportError, RuntimeError) as error:  # It refuses a Python that it does not know.
        return BuiltinEngine, f"{type(error).__name__}: {error}"
    from fuzzkern.workers.search.libfuzzer import LibFuzzer

    return LibFuzzer, ""


DefaultEngine, _atheris_error = _choose()


def engine_environment() -> dict[str, str]:
    """Adds `engine_note`, which says what is lost, to a run's environment if atheris is missing."""
    if not _atheris_error:
        return {}
    return {"engine_note": f"atheris does not import ({_atheris_error}), so {BuiltinEngine.LOSSES}"}
