"""Dead elements: garbage for the kernel, zeros for the reference, and a cause that says so."""

import runpy
from dataclasses import replace

import pytest
import torch

import fuzzkern as fk
from fuzzkern.fuzzer.validation import read_case
from fuzzkern.model.case import Layout
from fuzzkern.runtime.call import build_call
from fuzzkern.runtime.script import input_statements
from fuzzkern.store.workdir import Workdir
from tests.support import broken, case_of, write_harness

KINDS = ("stale", "huge", "nan", "inf")


def tail(N, keep):
    return torch.arange(N) >= keep


def declare(kernel, reference=lambda x: x.sum(-1), dead=tail, dtype=None, **options):
    inputs = {"x": fk.tensor("M N", dtype, range=(1, 2), dead=dead)}
    inputs |= {"keep": fk.number(2, 8)}
    dims = {"M": (1, 4), "N": (1, 16)}
    return fk.target(reference=reference, inputs=inputs, dims=dims, name="t", **options)(kernel)


def failing_kinds(target, device):
    cases = {kind: case_of(target, garbage={"x": kind}) for kind in KINDS}
    cases["zeros"] = case_of(target)
    return {kind for kind, case in cases.items() if broken(target, case, device)}


def times_zero(x, keep):
    return (x * (torch.arange(x.shape[1], device=x.device) < keep)).sum(-1)


@pytest.mark.parametrize(
    ("kernel", "failing"),
    [
        (lambda x, keep: x[:, :keep].sum(-1), set()),
        (times_zero, {"nan", "inf"}),
        (lambda x, keep: times_zero(x * x, keep) * 0 + x[:, :keep].sum(-1), {"huge", "nan", "inf"}),
        (lambda x: x.sum(-1), set(KINDS)),
    ],
)
def test_each_kind_of_garbage_shows_the_faults_that_need_it(kernel, failing, device):
    assert failing_kinds(declare(kernel), device) == failing


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "int32"])
@pytest.mark.parametrize("kind", KINDS)
def test_only_dead_elements_differ_for_the_reference(dtype, kind, device):
    target = declare(lambda x: x, dtype=dtype)
    case = case_of(target, garbage={"x": kind}).with_layout("x", Layout(broadcast=(0,)))
    x = build_call(target, case, device).arguments["x"]
    given, logical = x.values.double(), x.logical.values.double()
    assert torch.equal(given[:, :2], logical[:, :2]) and not logical[:, 2:].any()
    assert 0 not in x.strides and (given[:, 2:] != 0).all()
    in_range = ((given >= 1) & (given <= 2)).all()
    assert in_range == (kind == "stale" or dtype == "int32")


def append(x, keep):
    x[:, keep] = x[:, 0]
    return x


def decay(x, keep):
    return x.mul_(0.5).add_(1)


def decay_live(x, keep):
    x[:, :keep].mul_(0.5).add_(1)
    return x


@pytest.mark.parametrize(
    ("reference", "kernel", "failing"),
    [
        (append, append, set()),
        (append, lambda x: x, {"zeros", *KINDS}),
        (append, lambda x, keep: (x[:, keep].add_(x[:, 0]), x)[1], set(KINDS)),
        (decay, decay, set()),
        (decay, decay_live, set()),
        (decay_live, decay, set()),
    ],
)
def test_a_dead_element_is_judged_once_the_reference_overwrites_it(
    reference, kernel, failing, device
):
    assert failing_kinds(declare(kernel, reference, inplace=["x"]), device) == failing


def test_gradients_are_judged_in_live_elements_only(device):
    sound = declare(lambda x, keep: x[:, :keep].sum(-1), grad=["x"])
    assert not failing_kinds(sound, device)

    def doubled(x, keep):
        total = x[:, :keep].sum(-1)
        return 2 * total - total.detach()

    assert broken(declare(doubled, grad=["x"]), device=device) == ["CMP-02:value"]


def test_what_is_derived_from_an_input_sees_no_garbage_and_is_not_called_stale(device):
    @fk.target(
        reference=lambda x: x.cumsum(0),
        inputs={
            "x": fk.tensor("N", dead=lambda N: torch.arange(N) > 4),
            "sums": fk.derived(lambda x: x.cumsum(0)),
        },
        dims={"N": (8, 8)},
    )
    def copied(sums):
        return sums.clone()

    assert not failing_kinds(copied, device)


def test_a_cached_input_with_dead_elements_is_stale(device):
    seen = {}

    def kernel(x, keep):
        _, weights = seen.setdefault(x.data_ptr(), (x, x.clone()))
        return weights[:, :keep].sum(-1)

    target = declare(kernel)
    assert broken(target, case_of(target, garbage={"x": "nan"}), device) == ["ORD-02:stale"]


@pytest.mark.parametrize(
    ("dead", "words"),
    [
        (lambda N: torch.ones(N + 1, dtype=torch.bool), r"input 'x'.*\[17\].*\[4, 16\]"),
        (lambda N: torch.ones(N), "input 'x' must return a tensor of torch.bool, not torch.float"),
        (lambda: None, "input 'x' must return a tensor of torch.bool, not NoneType"),
    ],
)
def test_a_bad_mask_names_the_input(dead, words):
    target = declare(lambda x, keep: x, dead=dead)
    with pytest.raises(fk.HarnessError, match=words):
        build_call(target, case_of(target, {"M": 4, "N": 16}), "cpu")


def test_stored_garbage_is_checked():
    target = declare(lambda x: x, dtype="int32")
    case = case_of(target, garbage={"x": "stale"})
    assert read_case(case.to_json(), target.domain)[0] == case
    for garbage, words in (({"x": "nan"}, "one of stale"), ({"keep": "nan"}, "no dead elements")):
        with pytest.raises(ValueError, match=words):
            read_case(replace(case, garbage=garbage).to_json(), target.domain)


def test_check_is_given_the_dims_that_no_shape_shows(device):
    def declared(kernel):
        inputs = {"x": fk.tensor("2*N", dead=lambda N, W: torch.arange(2 * N) >= W)}
        dims = {"N": (1, 64), "W": (3, 9)}
        return fk.target(reference=lambda x: x.sum(), inputs=inputs, dims=dims, name="t")(kernel)

    sound, faulty = declared(lambda x: x[:3].sum()), declared(lambda x: x.sum())
    case, scope = case_of(sound, {"N": 50, "W": 3}, garbage={"x": "huge"}), {"torch": torch}
    exec("import functools\n" + input_statements(sound, case, device, for_reference=True), scope)
    inputs = scope["inputs"]
    assert inputs.keys() == {"x", "W"} and (inputs["x"][3:] > 1e38).all()
    assert scope["reference_inputs"]["x"].tolist() == [*inputs["x"][:3].tolist(), *[0] * 97]
    fk.check(sound, inputs, device=device)
    with pytest.raises(AssertionError, match="EXC-01:minted"):
        fk.check(faulty, inputs, device=device)
    with pytest.raises(fk.UsageError, match="x depends on the dim W"):
        fk.check(sound, {"x": inputs["x"]}, device=device)


HARNESS = """
@fk.target(reference=lambda x, y: x.sum(-1) + y.sum(-1), dtypes=["float32"], dims={"N": (1, 64)},
           inputs={name: fk.tensor("2 N", range=(-4, 4), contiguous=True,
                                   dead=lambda N: torch.arange(N) >= 3) for name in "xy"})
def padded_sum(x, y):
    return x[:, :3].sum(-1) + (y * (torch.arange(y.shape[1], device=y.device) < 3)).sum(-1)
"""


def test_a_finding_names_the_garbage_and_its_script_reproduces_it(fuzz, cli, tmp_path):
    fuzz(write_harness(tmp_path, HARNESS), workdir="work dir", cases=12, seed=1)
    (finding,) = Workdir(tmp_path / "work dir").database().findings()
    assert finding.case.garbage == {"y": "nan"} and finding.case.dims == {"N": 4}
    assert "garbage (NaN) in the dead elements of y" in cli("show", finding.id)
    cli("export", finding.id, "-o", tmp_path / "repro.py", "--device", "cpu")
    with pytest.raises(AssertionError, match="EXC-01"):
        runpy.run_path(str(tmp_path / "repro.py"))
