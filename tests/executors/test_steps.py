"""`steps=` and `carry=`: a call that is repeated with its state passed on."""

import pytest
import torch

import fuzzkern as fk
from tests.support import broken, case_of, verdict_on, write_harness

VALUES = fk.tensor("N", range=(-4, 4))
PER_STEP = fk.tensor("T N", range=(-4, 4))


def declare(kernel, reference, inputs, **options):
    usual = {"dims": {"T": (1, 12), "N": (1, 48)}, "steps": "T", "name": "k"}
    return fk.target(reference=reference, inputs=inputs, **usual | options)(kernel)


def momentum(p, m, g, step):
    m.mul_(0.9).add_(g, alpha=0.1)
    p.sub_(m / (1 - 0.9 ** (step + 1)), alpha=0.01)


def optimiser(counter=lambda step: step):
    def kernel(p, m, g, step):
        wide = p.float().clone(), m.float().clone()
        momentum(*wide, g.float(), counter(step))
        p.copy_(wide[0])
        m.copy_(wide[1])

    inputs = {"p": VALUES, "m": VALUES, "g": PER_STEP}
    return declare(kernel, momentum, inputs, inplace=["p", "m"])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_state_that_is_rounded_at_each_step_stays_within_budget(dtype, device):
    target = optimiser()
    verdict = verdict_on(target, case_of(target, dtype=dtype), device)
    assert (verdict.outcome, verdict.violations) == ("judged", ())


def test_a_counter_that_sticks_shows_only_after_enough_steps(device):
    target = optimiser(lambda step: min(step, 2))
    assert broken(target, case_of(target, {"T": 3}), device) == []
    (violation,) = verdict_on(target, case_of(target, {"T": 4}), device).violations
    assert violation.place == "updated p"


def decode(x, h, w, decay=0.9):
    h = x if h is None else h * decay + x * w
    return {"y": h.tanh(), "state": h}


def recurrent(kernel, **options):
    inputs = {"x": PER_STEP, "h": fk.tensor("N", range=(-4, 4), optional=True), "w": VALUES}
    return declare(kernel, decode, inputs, **{"carry": {"h": "state"}} | options)


def in_float32(x, h, w):
    wide = decode(x.float(), None if h is None else h.float(), w.float())
    return {key: value.to(x.dtype, copy=True) for key, value in wide.items()}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_output_is_fed_back_and_gradients_flow_through_every_step(dtype, device):
    target = recurrent(in_float32, grad=["x", "h", "w"])
    verdict = verdict_on(target, case_of(target, dtype=dtype), device)
    assert (verdict.outcome, verdict.violations) == ("judged", ())
    assert verdict.gradients == ("x", "h", "w")


def test_every_step_s_outputs_are_judged(device):
    def kernel(x, h, w, step):
        result = in_float32(x, h, w)
        return result | {"y": result["y"] * (step != 1)}

    (violation,) = verdict_on(recurrent(kernel), device=device).violations
    assert violation.place == "output['y'] of step 1"


def test_an_output_that_is_the_state_is_kept_as_it_was_at_its_step(device):
    def add(total, x):
        return total.add_(x)

    def sums(out, total, x):
        torch.testing.assert_close(torch.stack(out), total + x.cumsum(0))

    inputs = {"total": VALUES, "x": PER_STEP}
    target = declare(add, add, inputs, inplace="total", ensures=sums, out_dtype=["dtype"])
    verdict = verdict_on(target, device=device)
    assert not verdict.violations and "properties" in verdict.exercised


def test_a_mask_on_state_needs_no_output_from_the_kernel(device):
    def reference(cache, x, step):
        cache[step] = x
        return fk.masked(cache, torch.arange(len(cache), device=x.device)[:, None] <= step)

    def kernel(cache, x, step):
        cache[step:] = x

    inputs = {"cache": fk.tensor("T+2 N"), "x": PER_STEP}
    assert broken(declare(kernel, reference, inputs, inplace="cache"), device=device) == []


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"steps": "S"}, "steps names an unknown dim 'S'"),
        ({"steps": (1, 8)}, "steps needs the name of a dim"),
        ({"dims": {"T": (0, 3), "N": [2]}}, "T may be 0"),
        ({"steps": None}, "needs steps="),
        ({"carry": {"state": 0}}, "unknown input 'state'"),
        ({"carry": ["h"]}, "must map"),
        ({"carry": {"h": 1}}, "takes 'h' from output 1, but there is none"),
    ],
)
def test_a_mistake_is_named(options, cause):
    with pytest.raises(fk.HarnessError, match=cause):
        broken(recurrent(in_float32, **options))


RING = """
def reference(cache, x):
    return torch.cat([cache, x[None]])

@fk.target(reference=reference, inputs={"cache": fk.tensor("1 N"), "x": fk.tensor("T N")},
           dims={"T": (1, 12), "N": (1, 8)}, steps="T", carry={"cache": 0})
def append(cache, x):
    return torch.cat([cache, x[None] if len(cache) < 5 else cache[:1]])
"""


def test_the_number_of_steps_is_fuzzed_and_shrunk(fuzz, tmp_path):
    progress = fuzz(write_harness(tmp_path, RING), cases=30, seed=1, max_findings=1)
    (finding,) = progress.findings.values()
    assert finding.case.dims == {"T": 5, "N": 1}
