"""The engine for hosts without atheris, such as aarch64 ones. It is pure Python."""

from __future__ import annotations

import contextlib
import dis
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

_CROSSOVER_SHARE = 0.5
"""As in libFuzzer."""
_RARITY_REFRESH = 64
"""Inputs between one weighing of the corpus and the next."""
_CONDITIONAL_JUMPS = {op for name, op in dis.opmap.items() if "_IF_" in name or name == "FOR_ITER"}
_FREE_TOOL_IDS = (3, 4)
"""Those of `sys.monitoring` that are not set aside for debuggers, coverage or profilers."""


class BuiltinEngine:
    """Keeps each input that has a new feature, and prefers parents whose features are rare."""

    LOSSES = (
        "the built-in engine searches, without libFuzzer's choice of parents. Gates, mutations and"
        " Triton coverage are the same, but a seed gives other cases"
    ) + ", and tracing Python branches slows each case" * (sys.version_info < (3, 12))

    def __init__(self, functions: Iterable[FunctionType]) -> None:
        codes = (code for function in functions for code in nested_code(function.__code__))
        self._codes = list({id(code): code for code in codes}.values())
        # By identity: equal code objects may come from different files, and are slow to hash.
        self._numbers = {id(code): number for number, code in enumerate(self._codes)}
        self._jumps: set[tuple[int, int, int]] = set()
        self._input = b""
        self._corpus: dict[bytes, frozenset[str]] = {}
        self._hits: Counter[str] = Counter()

    def branches(self) -> set[str]:
        return {"python {}:{}>{}".format(*jump) for jump in self._jumps}

    def report(self, features: Iterable[str]) -> None:
        # The empty name lets the corpus start even for a kernel that shows no feature.
        found = frozenset(("", *features))
        if self._input and not found <= self._hits.keys():
            self._corpus[self._input] = found
        self._hits.update(found)
        self._jumps.clear()

    def run(
        self,
        seed: int,
        max_bytes: int,
        test: Callable[[bytes], None],
        mutate: Callable[[bytes, bytes | None], bytes],
    ) -> None:
        """An exception from `test` or `mutate` ends it, and it can then be run again."""
        rng = random.Random(seed)
        with contextlib.ExitStack() as undo:
            if self._codes:
                self._monitor(undo) if hasattr(sys, "monitoring") else self._trace(undo)
            while True:
                parents = list(self._corpus) or [b""]
                weights = [self._rarity(parent) for parent in parents]
                for _ in range(min(len(parents), _RARITY_REFRESH)):
                    first, second = rng.choices(parents, weights, k=2)
                    self._input = mutate(first, second if rng.random() < _CROSSOVER_SHARE else None)
                    test(self._input)

    def _rarity(self, parent: bytes) -> float:
        return 1 / min((self._hits[name] for name in self._corpus.get(parent, ())), default=1)

    def _monitor(self, undo: contextlib.ExitStack) -> None:
        """From Python 3.12. Other code runs at full speed."""
        monitoring: Any = vars(sys)["monitoring"]
        numbers, record = self._numbers, self._jumps.add

        def on_branch(code: CodeType, source: int, destination: int) -> None:
            record((numbers[id(code)], source, destination))

        tool = next(tool for tool in _FREE_TOOL_IDS if monitoring.get_tool(tool) is None)
        monitoring.use_tool_id(tool, "fuzzkern")
        undo.callback(monitoring.free_tool_id, tool)
        events = monitoring.events
        monitoring.register_callback(tool, events.BRANCH, on_branch)
        monitoring.register_callback(tool, events.PY_START, lambda code, at: on_branch(code, 0, at))
        for code in self._codes:
            monitoring.set_local_events(tool, code, events.BRANCH | events.PY_START)
            undo.callback(monitoring.set_local_events, tool, code, 0)

    def _trace(self, undo: contextlib.ExitStack) -> None:
        """For Python 3.11, where every call in the process has to pass through `on_call`."""
        numbers, record = self._numbers, self._jumps.add

        def on_call(frame: FrameType, event: str, argument: Any) -> Any:
            if (number := numbers.get(id(frame.f_code))) is None:
                return None
            # By instruction, since one line can hold a branch.
            frame.f_trace_lines, frame.f_trace_opcodes = False, True
            code, previous = frame.f_code.co_code, 0

            def on_step(frame: FrameType, event: str, argument: Any) -> Any:
                nonlocal previous
                if not previous or code[previous] in _CONDITIONAL_JUMPS:
                    record((number, previous, frame.f_lasti))
                previous = frame.f_lasti
                while code[previous] == dis.EXTENDED_ARG:  # What it extends gets no event.
                    previous += 2
                return on_step

            return on_step

        undo.callback(sys.settrace, sys.gettrace())
        sys.settrace(on_call)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)
