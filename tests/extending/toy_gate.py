"""A whole gate in one file: a zero must have the sign that it has in the reference."""

from fuzzkern.model.gates import Gate, Kind, register
from fuzzkern.model.verdict import Violation


def check(seen):
    for place, got in seen.run.results.items():
        want = seen.expected.results[place]
        if ((got == 0) & (want == 0) & (got.signbit() != want.signbit())).any():
            yield Violation("SGN-01", "zero", place, f"{place} has a zero of the wrong sign")


register(
    "SGN-01",
    Gate(
        "zeros keep their sign",
        {"zero": Kind(family="signed zero")},
        exercised=lambda evidence: evidence.right,
        check=check,
    ),
)
