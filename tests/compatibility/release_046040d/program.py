"""Uses every name in `fuzzkern.__all__`, and the other published paths, as a user's program may."""

import sys

import torch

import fuzzkern as fk


def lookup(table, rows, bounds, scale, shift):
    return table[rows] * scale + shift + bounds[-1]


@fk.target(
    reference=lookup,
    inputs={
        "table": fk.tensor("V D", range=(-4, 4)),
        "rows": fk.indices("T", below="V"),
        "bounds": fk.offsets("T"),
        "scale": fk.choice(1.0, 0.5),
        "shift": fk.number(0, 3),
    },
    dims={"V": (1, 8), "D": [1, 4], "T": (1, 8)},
    dtypes=["float32"],
    grad=["table"],
    upstream=fk.gradient(range=(-2, 2)),
)
def sound(table, rows, bounds, scale, shift):
    return lookup(table, rows, bounds, scale, shift)


@fk.target(reference=lambda x: x * 2, inputs={"x": fk.tensor("N")}, dims={"N": (1, 8)})
def wrong(x):
    return x * 3


def raises(kind, function, *arguments, **options):
    try:
        function(*arguments, **options)
    except kind:
        return True
    return False


if __name__ == "__main__":
    assert isinstance(sound, fk.Target) and wrong(torch.ones(1)).item() == 3
    assert raises(fk.HarnessError, fk.tensor, "N", dtype="float7")
    assert raises(fk.UsageError, fk.fuzz, sound, seconds=-1)
    assert raises(AssertionError, fk.check, wrong, {"x": torch.ones(4)}, device="cpu")

    outcome = fk.fuzz(wrong, cases=5, seed=1, device="cpu", workdir=sys.argv[1])
    assert not outcome.passed and outcome.seed == 1 and outcome.statistics.counts["cases"] == 5
    assert raises(AssertionError, outcome.check)
    (finding,) = outcome.findings
    assert (finding.gate, finding.kind, finding.case.dims) == ("CMP-01", "value", {"N": 1})
    assert len(finding.id) == 8 and finding.depends_on == ()

    result = fk.verify(sound, device="cpu", cases=0)
    assert result.passed and not result.findings and result.gates["CMP-02"].status == "pass"

    from fuzzkern.cli.main import main  # noqa: F401
    from fuzzkern.execution.launches import launch_features  # noqa: F401
    from fuzzkern.execution.trace import Trace
    from fuzzkern.execution.triton import flush, install, possible_features, tracing  # noqa: F401

    install()
    with tracing(trace := Trace()):
        flush(trace)
    assert trace.features == set()

    from fuzzkern.glr import gdn2, packing, plan, stages  # noqa: F401

    print("passed")
