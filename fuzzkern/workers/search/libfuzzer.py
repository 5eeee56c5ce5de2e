"""The `Engine` that wraps atheris, private API included.

Python branches are collected here instead of going straight to libFuzzer, so that a worker knows
when a case is new, and can restore a corpus after a crash without running it again.
"""

from __future__ import annotations

import dis
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

import atheris

from fuzzkern.runtime import torch_compile

_COUNTERS = 2**14
"""Reserved up front: thousands of late reservations crash libFuzzer."""
_FLAGS = (
    # Shorter bytes are no smaller tensor.
    *("-reduce_inputs=0", "-len_control=0"),
    # Limits and signals are the supervisor's. A timeout of 0 would not turn the timer off.
    *("-rss_limit_mb=0", "-malloc_limit_mb=0", "-timeout=2000000", "-report_slow_units=2000000"),
    *(f"-handle_{name}=0" for name in ("segv", "bus", "abrt", "ill", "fpe", "int", "term", "xfsz")),
    *("-mutate_depth=1", "-reload=0", "-detect_leaks=0", "-verbosity=0"),
)


class LibFuzzer:
    def __init__(self, functions: Iterable[FunctionType]) -> None:
        subjects: list[Any] = [_self_test_subject, *torch_compile.instrumentable(functions)]
        for function in subjects:
            # Comparison tracing stays off: it keeps every compared tensor alive.
            function.__code__ = atheris.patch_code(function.__code__, False)
        # atheris numbers blocks in the order of a set, which differs from one worker to the next.
        blocks = (block for function in subjects for block in _blocks(function.__code__))
        self._names = {block: f"python {position}" for position, block in enumerate(blocks)}
        self._pool = [atheris._reserve_counter() for _ in range(_COUNTERS + 1)][:-1]
        self._counters: dict[str, int] = {}
        self._branches: set[int] = set()
        self._bump: Callable[[int], None] | None = None

    def branches(self) -> set[str]:
        return {self._names.get(branch) or f"atheris {branch}" for branch in self._branches}

    def report(self, features: Iterable[str]) -> None:
        assert self._bump is not None
        # libFuzzer needs one feature to start from, even for a kernel that shows none.
        for feature in ("", *sorted(features)):
            self._bump(
                self._pool[self._counters.setdefault(feature, len(self._counters)) % _COUNTERS]
            )
        self._branches.clear()

    def run(
        self,
        seed: int,
        max_bytes: int,
        test: Callable[[bytes], None],
        mutate: Callable[[bytes, bytes | None], bytes],
    ) -> None:
        def test_one(data: bytes) -> None:
            if self._bump is None:
                self._take_over()
            test(data)

        atheris.Setup(
            ["fuzzkern", f"-seed={seed % (2**31 - 1) + 1}", f"-max_len={max_bytes}", *_FLAGS],
            test_one,
            custom_mutator=lambda data, _size, _seed: mutate(data, None),
            custom_crossover=lambda data, other, _size, _seed: mutate(data, other),
        )
        atheris.Fuzz()

    def _take_over(self) -> None:
        """`Fuzz` rebinds the hook as it starts, so this has to wait for the first input."""
        self._bump, atheris._trace_branch = atheris._trace_branch, self._branches.add
        _self_test_subject(True)
        taken = len(self._branches)
        _self_test_subject(False)
        if not 0 < taken < len(self._branches) or not self._branches <= self._names.keys():
            raise RuntimeError("atheris no longer reports branches through atheris._trace_branch")
        self._branches.clear()


def _blocks(code: CodeType) -> Iterator[int]:
    """The numbers that patched code passes to the hook, in the order of its bytecode."""
    is_hook_loaded = False
    for instruction in dis.get_instructions(code):
        if isinstance(instruction.argval, CodeType):
            yield from _blocks(instruction.argval)
        elif is_hook_loaded and type(instruction.argval) is int and "CONST" in instruction.opname:
            yield instruction.argval
            is_hook_loaded = False
        is_hook_loaded |= instruction.argval == "_trace_branch"


def _self_test_subject(flag: bool) -> int:
    if flag:
        return 1
    return 0
