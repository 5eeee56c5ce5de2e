"""The catalogue of gates: their ids, contracts and kinds."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Gate:
    contract: str
    free_kinds: tuple[str, ...] = ()
    """Kinds of violation that need no tolerance."""
    value_kinds: tuple[str, ...] = ()

    @property
    def kinds(self) -> tuple[str, ...]:
        return self.free_kinds + self.value_kinds


GATES = {
    "CMP-01": Gate("values agree across input distributions", (), ("value",)),
    "CMP-02": Gate("each requested gradient agrees", ("missing",), ("value",)),
    "CMP-03": Gate("every declared shape works", ("count", "shape"), ("value",)),
    "ORD-01": Gate("long reductions err no more than reordering explains", (), ("value",)),
    "ORD-02": Gate(
        "calls are repeatable and independent",
        ("repeat", "alias", "stale", "order", "unfinished", "history", "trials", "key"),
    ),
    "ORD-03": Gate("cancelling inputs stay within budget", (), ("value",)),
    "PRC-01": Gate("each dtype is accurate and kept", ("dtype",), ("value", "rounding")),
    "PRC-02": Gate("arithmetic is done in float32", (), ("accumulator", "operands", "float8")),
    "EXC-01": Gate(
        "NaN and Inf are where the reference has them", ("swallowed", "minted", "spread", "class")
    ),
    "EXC-02": Gate("subnormals are treated as the reference treats them", (), ("flushed", "value")),
    "RES-01": Gate("outputs are plain tensors on the inputs' device", ("type", "device")),
    "RES-02": Gate(
        "launches fit the hardware", ("grid", "shared", "registers", "tmem", "threads", "compile")
    ),
    "LAY-01": Gate("the answer does not depend on layout", (), ("strides", "offset", "far")),
    "MEM-01": Gate("no access outside the tensors", ("read", "write")),
    "MEM-02": Gate("no output comes from uninitialised memory", ("unwritten", "uninitialised")),
    "MEM-03": Gate("inputs and upstream gradients are unchanged", ("input", "upstream")),
    "RUN-01": Gate(
        "no exception, signal, device fault, exit or false promise",
        ("exception", "signal", "device", "exit", "memory", "patch", "promise", "assert"),
    ),
    "RUN-02": Gate("no hang", ("hang",)),
}


def is_tolerance_free(gate: str, kind: str) -> bool:
    return kind in GATES[gate].free_kinds
