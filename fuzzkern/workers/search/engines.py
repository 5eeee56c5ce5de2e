"""Chooses what drives the search: atheris wherever it imports, or else the built-in engine."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Protocol

from fuzzkern.workers.search.builtin_engine import BuiltinEngine


class Engine(Protocol):
    """Records the Python branches of some functions, keeps a corpus, and picks parents from it."""

    def __init__(self, functions: Iterable[FunctionType]) -> None: ...

    def branches(self) -> set[str]:
        """The Python branches taken since the last call of `report`."""

    def report(self, features: Iterable[str]) -> None:
        """Gives the features of the input that is being tested."""

    def run(
        self,
        seed: int,
        max_bytes: int,
        test: Callable[[bytes], None],
        mutate: Callable[[bytes, bytes | None], bytes],
    ) -> None:
        """Never returns. `mutate` gets a second parent for a crossover."""


def _choose() -> tuple[type[Engine], str]:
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
