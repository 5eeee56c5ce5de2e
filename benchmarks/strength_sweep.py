"""Decides whether a mutant changes behaviour, with neither fuzzkern's search nor its budgets.

The shapes were chosen by reading each kernel and its launcher, to take every path at its edges.
The mutant and the unchanged kernel run on each, and both are measured against the reference.
"""

import functools
import itertools
import math
import random
from dataclasses import replace

import torch

from fuzzkern.backends.triton import planting
from fuzzkern.fuzzer.nominal import misfit, nominal_case
from fuzzkern.model.case import Mark, Recipe, Values
from fuzzkern.model.kernel_source import Edit, KernelSource
from fuzzkern.model.trace import Unrunnable
from fuzzkern.runtime.call import build_call
from fuzzkern.runtime.kernel import Conditions, Runner
from fuzzkern.runtime.reference.expected import run_reference
from fuzzkern.strength.coverage import entered

ROWS = [(3, 37), (2, 64), (5, 1), (2, 1025)]
TALL = [(267, 5)]  # More rows than a GPU has multiprocessors.
CHUNKED = [(2, 33, 2, 5, 19), (1, 17, 1, 33, 16), (1, 65, 1, 65, 33), (2, 16, 1, 16, 3)]
SHAPES = {
    "liger_softmax": ("M N", [*ROWS, (2, 65537), (3, 131172)]),
    "liger_swiglu": ("M N", ROWS),
    "liger_geglu": ("M N", ROWS),
    "liger_rms_norm": ("M N", [*ROWS, *TALL, (32769, 3)]),
    "liger_layer_norm": ("M N", [*ROWS, *TALL]),
    "liger_group_norm": (
        "B G C L",
        [
            (2, 3, 5, 7),
            (3, 2, 2, 16),
            (2, 2, 1, 1),
            (2, 2, 3, 33),
            (2, 2, 1, 65537),
            (2, 2, 2, 65600),
        ],
    ),
    "liger_kl_div": ("M V", [*ROWS, (2, 16385), (3, 32868)]),
    "liger_cross_entropy": ("M V", [(7, 37), (6, 64), (5, 1), (6, 2), (4, 32769), (4, 65636)]),
    "liger_rope": ("B HQ HK T R", [(2, 3, 5, 4, 7), (3, 4, 2, 2, 8), (2, 6, 1, 3, 1)]),
    "glr_rg_lru": ("B T D", [(2, 33, 35), (3, 70, 5), (2, 32, 64), (3, 1, 3), (2, 0, 3)]),
    "glr_packed": ("N T H K V", [*CHUNKED, (5, 20, 1, 3, 3), (2, 0, 1, 3, 3)]),
}
VALUES = (
    Values(),
    Values(scale=100.0),
    Values(scale=2.0**-12),
    Values(shift=-300.0),
    Values("ramp", scale=8.0),
    Values("integers"),
    Values("constant", scale=0.0),
)
MOST_COST, FEWEST_CASES = 1e7, 6
"""For one mutant: estimated microseconds, unless fewer cases than this have run."""
WORSE = 4
"""A mutant changes behaviour if it errs this many times as much as the unchanged kernel does, and
by this many units in the last place of the result's largest element."""


def cases(target):
    """Each shape in each dtype and with each kind of values. Flags take their values in turn."""
    domain, rng = target.domain, random.Random(0)
    names, shapes = SHAPES[target.name]
    nominal, first = nominal_case(domain), next(iter(domain.arrays))
    rounds = [(VALUES[0], dtype) for dtype in sorted(domain.dtypes, key="float32".__ne__)]
    rounds += zip(VALUES[1:] * 2, itertools.cycle(["float32", "bfloat16", "float32", "float16"]))
    for (values, dtype), shape in itertools.product(rounds, shapes):
        dims = dict(zip(names.split(), shape, strict=True))
        case = replace(nominal.with_dims(dims), dtype=dtype, seed=rng.getrandbits(24))
        case = case.with_recipe(first, Recipe(values=values))
        for name, spec in domain.inputs.items():
            if spec.labels:
                case = case.with_recipe(name, rng.choice(spec.labels))
            elif spec.optional and rng.random() < 0.4:
                case = case.with_recipe(name, None)
            elif name in domain.offsets:
                case = case.with_recipe(name, rng.choice([(), (1, 1, 17), (16, -1), (-2,)]))
            elif getattr(spec, "also", ()) and rng.random() < 0.6:  # One label is ignored.
                ignored = Mark(str(float(spec.also[0])), ((1, 1),))
                case = case.with_recipe(name, Recipe(values=Values(marks=(ignored,))))
            elif spec.optional:
                case = case.with_recipe(name, Recipe())
        assert not misfit(case, domain), misfit(case, domain)
        yield case


def fails(run):
    return bool(run.error or run.trace.bad_access or any(not d.inside for d in run.damage))


class Point:
    """One case, and what the unchanged kernel does on it."""

    def __init__(self, target, device, clock, case):
        self.case, call = case, build_call(target, case, device)
        self.expected = run_reference(target, call, math.inf, fast=True)
        self._runner = Runner(target, call, self.expected, clock, math.inf)
        usual = self.run()
        self.results, self.cost = usual.results, usual.cost
        self.is_sound = not fails(usual)
        launched = {entered(function.__name__) for function in usual.trace.kernels}
        self.features = usual.trace.features | launched

    def run(self):
        return self._runner.first_run(Conditions(), False)

    def compare(self, run):
        """The mutant's run is "changed", or differs by "rounding", or is the "same"."""
        if fails(run):
            return "changed"
        found = "same"
        for place, usual in self.results.items():
            if usual is None or not usual.numel():
                continue
            got, want = run.results[place].double(), self.expected.results[place].double()
            unit, usual = torch.finfo(usual.dtype), usual.double()
            finite = usual.isfinite() & want.isfinite()
            if not torch.allclose(got, usual, 0, 0, equal_nan=True):
                found = "rounding"
            if finite.any():
                ours, theirs = ((x - want)[finite].abs().max() for x in (got, usual))
                ulp = unit.eps * want[finite].abs().max().clamp(min=unit.tiny)
                if not ours <= WORSE * max(theirs, ulp):
                    return "changed"
        return found


@functools.cache
def points(target, device, clock):
    return [
        functools.cache(functools.partial(Point, target, device, clock, c)) for c in cases(target)
    ]


def label(target, device, clock, source, edit, evidence, scratch):
    """A worker's job. Returns the label, and the case that shows it."""
    change = planting.Planting(KernelSource(**source), Edit(**edit), scratch)
    found, witness, ran, cost = "unreached", None, 0, 0.0
    for point in (make() for make in points(target, device, clock)):
        is_affordable = ran < FEWEST_CASES or cost + point.cost < MOST_COST
        if not point.is_sound or point.features.isdisjoint(evidence) or not is_affordable:
            continue
        try:
            with change.planted():
                run = point.run()
        except Unrunnable:
            continue
        if run.error and not run.trace.bad_access and planting.is_build_error(run.error):
            return "uncompilable", None
        ran, cost = ran + 1, cost + point.cost
        if (seen := point.compare(run)) == "changed":
            return seen, point.case.to_json()
        if found != "rounding":
            found, witness = seen, point.case.to_json() if seen == "rounding" else None
    return found, witness
