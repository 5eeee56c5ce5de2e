"""The autotuner's trial runs, and the config that it keeps for a key."""

import pytest
import torch
import triton
import triton.language as tl

import fuzzkern as fk
from tests.support import case_of, verdict_on


@triton.jit
def add_sum(x, total, scratch, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(scratch, 1.0)
    tl.atomic_add(total, tl.sum(tl.load(x + at, at < n, 0.0)))


@triton.jit
def partial_sums(x, total, scratch, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(total + tl.program_id(0), tl.sum(tl.load(x + at, at < n, 0.0)))


def configs(**options):
    return [triton.Config({"BLOCK": block}, **options) for block in (16, 64)]


def summing(kernel, start=0.0, blocks=None, **options):
    inputs = {"x": fk.tensor("N", contiguous=True, range=(1, 2))}
    tuned = triton.autotune(options.pop("configs", configs()), options.pop("key", ["n"]), **options)
    launcher = tuned(kernel)[lambda meta: (blocks or triton.cdiv(meta["n"], meta["BLOCK"]),)]

    @fk.target(
        reference=lambda x: x.sum() + 4 * start,
        inputs=inputs,
        dims={"N": (2, 64)},
        dtypes=["float32"],
        waive={"ORD-02:repeat": "atomic additions"},
    )
    def total(x):
        launcher(x, sums := x.new_full((4,), start), x.new_zeros(1), len(x))
        return sums.sum()

    return total


def found(target, device, n=40, config=0):
    verdict = verdict_on(target, case_of(target, {"N": n}, config=config), device)
    assert verdict.outcome == "judged"
    return [f"{v.gate}:{v.kind} {v.message}" for v in verdict.violations]


@pytest.mark.parametrize("config", [0, 1])
@pytest.mark.parametrize(("start", "remedy"), [(0.0, "reset_to_zero"), (1.0, "restore_value")])
def test_an_argument_that_trial_runs_change_is_named_with_its_remedy(start, remedy, config, device):
    (message,) = found(summing(add_sum, start), device, config=config)
    assert message.startswith("ORD-02:trials")
    assert f"leave total of add_sum changed; it needs {remedy}" in message
    assert found(summing(add_sum, start, **{remedy: ["total"]}), device, config=config) == []


def test_what_one_config_leaves_for_another_is_found(device):
    (message,) = found(summing(partial_sums), device, config=1)
    assert "total of partial_sums" in message
    zeroing = configs(pre_hook=lambda named: named["total"].zero_())
    assert found(summing(partial_sums, configs=zeroing), device, config=1) == []


def test_resetting_what_was_not_zero_is_found(device):
    (message,) = found(summing(add_sum, 1.0, reset_to_zero=["total"]), device)
    assert message.startswith("ORD-02:trials") and "restore_value" in message


def test_one_config_gets_no_trial_run(device):
    assert found(summing(add_sum, configs=configs()[:1]), device) == []


def test_hooks_are_called_as_triton_calls_them(device):
    calls = []

    def before(named, reset_only=False):
        calls.append(("reset" if reset_only else "before", named["BLOCK"]))
        named["total"].zero_()

    def after(named, exception):
        calls.append(("after", exception))

    hooked = configs(pre_hook=lambda named: calls.append(("config", named["BLOCK"])))
    assert found(summing(add_sum, configs=hooked, pre_hook=before, post_hook=after), device) == []
    first_call = [("config", 64), ("before", 64), ("after", None), ("reset", 16), ("config", 16)]
    assert calls[-5:] == first_call
    assert set(calls[:-5]) == {("config", 16)}


def test_a_hook_that_fails_in_a_trial_run_is_found(device):
    (message,) = found(summing(add_sum, pre_hook=lambda named: named["total"].zero_()), device)
    assert message.startswith("ORD-02:trials") and "unexpected keyword argument" in message


def covering(key):
    """One program, so the block has to cover all of `n`."""

    def prune(candidates, named, **_):
        return [config for config in candidates if config.kwargs["BLOCK"] >= named["n"]]

    return summing(partial_sums, blocks=1, key=key, prune_configs_by={"early_config_prune": prune})


def test_a_key_that_lacks_what_pruning_reads_is_found_after_another_call(device):
    target = covering(key=[])
    assert found(target, device, n=40) == found(target, device, n=10) == []
    (message,) = found(target, device, n=40)
    assert message.startswith("ORD-02:key") and "`key` lacks n (then 10, now 40)" in message


def test_a_full_key_is_quiet(device):
    target = covering(key=["n"])
    assert [found(target, device, n) for n in (40, 10, 40)] == [[], [], []]


def test_a_second_launch_in_one_call_gets_the_config_kept_for_its_key(device):
    from fuzzkern.backends.triton import tracing
    from fuzzkern.model.trace import Trace

    pruned_for = []

    def prune(candidates, named, **_):
        pruned_for.append(named["n"])
        return candidates[named["n"] > 16 :]

    kernel = triton.autotune(configs(), [], {"early_config_prune": prune})(partial_sums)
    x, total = torch.ones(40, device=device), torch.zeros(1, device=device)
    with tracing(Trace()):
        for n in (10, 40):
            kernel[(1,)](x, total, total, n)
    assert (pruned_for, total.item()) == ([10], 16)
