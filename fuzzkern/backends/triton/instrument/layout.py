"""What the host and an instrumented kernel agree on."""

from __future__ import annotations

from typing import NamedTuple

from fuzzkern.model.formulas import TURNS

PARAMETERS = ("flags", "words", "stray", "launch")
"""The added int64 parameters: the address of the kernel's flags, a byte a feature; that of the
words for its formulas; that of the `Stray`; and the launch's number. A start and a size follow for
each pointer parameter."""

WORDS_A_NODE = len(TURNS) + 1
"""One for each program that notes its values, and one that all others write and nobody reads."""


class Stray(NamedTuple):
    """The first access out of bounds, as int64 words on the device."""

    launch: int
    """0 until a program claims the record."""
    access: int
    pointer: int
    """Which of the kernel's pointer parameters the address came from."""
    address: int
    x: int
    y: int
    z: int


DECOY = 8 * len(Stray._fields)
"""Offset from the `Stray` of a word that is always 0. It stands in for a lock out of bounds."""

PROMISE = DECOY + 8
"""Offset from the `Stray` of a second one, for the first false promise. Its `access` is the number
of the promise, and it has no pointer or address."""

FLAGS = PROMISE + DECOY
"""Offset from the `Stray` of the first kernel's flags."""

NO_ADDRESS = 2**63 - 1
