"""Compiling for a GPU that is not there."""

from dataclasses import replace

import pytest
import torch
from triton.compiler import CompiledKernel

from fuzzkern.backends.triton import cache
from fuzzkern.campaign.resources import survey
from fuzzkern.crossarch.emulators import emulating
from fuzzkern.errors import UsageError
from fuzzkern.fuzzer.nominal import nominal_case
from fuzzkern.harness.domain import Domain
from fuzzkern.harness.loading import load
from fuzzkern.harness.sources import Source
from fuzzkern.model import places
from fuzzkern.model.architectures import ARCHITECTURES, architectures
from fuzzkern.model.case import Case
from fuzzkern.model.usage import Kernel, Usage
from fuzzkern.report.resources import resources_caveats, resources_json, resources_text
from fuzzkern.runtime.call import build_call
from fuzzkern.store.workdir import Workdir
from fuzzkern.workers.cache import managed_cache
from tests.support import ROOT, case_of

HERE = ROOT / "tests" / "crossarch"


@pytest.fixture(scope="module")
def surveys(tmp_path_factory):
    source, workdir = Source(str(HERE / "offline_targets.py")), tmp_path_factory.mktemp("workdir")
    return {found.target: found for found in survey(source, ["sm_100"], [], Workdir(workdir))}


def fate(row):
    marks = (mark for mark in ("within_limits", "guessed", "skipped") if row[mark])
    return (*row["constants"].values(), next(marks, "fails"))


@pytest.mark.parametrize(
    ("target", "fates"),
    [
        ("by_device", [(128, "within_limits")] * 2),  # One for each dtype.
        ("staged", [("within_limits",), (256, "within_limits")]),
        ("operator", [("within_limits",), (64, "within_limits")]),
        ("lookup", [("within_limits",), (128, "within_limits")]),
        ("descriptor", [("within_limits",)]),
        ("one_config_too_large", [(512, "skipped"), (2, "within_limits")]),
        ("all_configs_too_large", [(512, "fails"), (1024, "fails")]),
        ("fallback", [(512, "skipped"), (64, "within_limits")]),
        ("tall_grid", [(64, "fails")]),
        ("uncompilable", [(1024, "fails"), (64, "within_limits")]),
    ],
)
def test_launches_are_those_of_the_card(surveys, target, fates):
    assert [fate(row) for row in resources_json([surveys[target]])] == fates
    assert not [*resources_caveats(surveys[target])]


def test_each_kernel_has_its_language(surveys):
    rows = resources_json([surveys["fallback"]])
    assert [row["language"] for row in rows] == ["gluon", "triton"]


def test_problems_are_told_with_their_circumstances(surveys):
    told = resources_text(surveys["all_configs_too_large"])
    assert "FAILS: gluon_kernel needs 262144 bytes of shared memory; the limit is 232448" in told
    assert "at N=64 float32, with ROWS=512" in told
    assert "does not compile" in (told := resources_text(surveys["uncompilable"]))
    assert "too wide" in told


def test_what_cannot_be_emulated_is_no_failure_and_no_pass(surveys):
    assert fate(resources_json([surveys["guess"]])[-1]) == (1024, "guessed")
    assert "is Gluon" in surveys["guess"].gaps[0]
    assert not surveys["guess"].tested
    assert (surveys["autocast"].kernels, "autocast" in surveys["autocast"].gaps[0]) == ({}, True)
    assert not surveys["no_kernel"].tested


def test_a_stored_case_shows_the_planted_kernel_over_512_columns(cli):
    workdir = Workdir(ROOT / cli.workdir)
    workdir.add_to_corpus("planted_tmem", Case({"N": 129}, "float16").dumps())
    arguments = ("resources", "--target", HERE / "planted_tmem.py", "--arch", "sm_100")
    narrow, wide = cli.json(*arguments, code=1)
    assert (narrow["within_limits"], narrow["mma"]) == (True, "tcgen05.mma")
    assert 0 < narrow["registers"] <= 255
    assert (wide["within_limits"], wide["uses_tcgen05"]) == (False, True)
    assert (wide["tmem_columns"], wide["dims"]) == (768, {"N": 129})


@pytest.fixture(scope="module")
def glr_on_blackwell():
    """The kernels that `glr_bwd` launches at its widest heads. All of them fit."""
    with emulating(["sm_100"], Source("glr_bwd"), managed_cache()) as (emulator,):
        widest = nominal_case(Domain.from_json(emulator.domains()["glr_bwd"]))

        def launched(dtype, **dims):
            case = replace(widest, dtype=dtype).with_dims({"K": 128, "V": 128, **dims})
            answer = emulator.ask("survey", "glr_bwd", case=case.to_json())
            kernels = [Kernel.from_json(data) for data in answer["kernels"]]
            assert (answer["gap"], [k.problem for k in kernels if k.problem]) == ("", [])
            return kernels

        yield launched


@pytest.mark.parametrize("batch", [1, 4, 8], ids=lambda B: f"scans cut for {8 * B} heads")
def test_the_native_glr_kernels_manage_tensor_memory_and_do_not_spill(glr_on_blackwell, batch):
    kernels = {kernel.name: kernel for kernel in glr_on_blackwell("bfloat16", B=batch, T=64, H=8)}
    for stage in ("state_scan", "reverse_scan", "wy_vjp"):
        kernel = kernels[f"native_{stage}_kernel"]
        assert kernel.usage.mma == "tcgen05.mma", stage
        assert 0 < kernel.usage.tmem_columns <= 512, stage
    assert [kernel.usage.spill_bytes for kernel in kernels.values()] == [0] * 6


def test_gates_with_one_value_a_head_do_not_make_a_native_kernel_spill():
    name = "glr_gated_delta"
    with emulating(["sm_100"], Source(name), managed_cache()) as (emulator,):
        nominal = nominal_case(Domain.from_json(emulator.domains()[name]))
        case = replace(nominal, dtype="bfloat16").with_dims({"K": 128, "V": 128})
        kernels = emulator.ask("survey", name, case=case.to_json())["kernels"]
    assert [Kernel.from_json(data).usage.spill_bytes for data in kernels] == [0] * 6


def test_the_portable_glr_kernels_use_blackwells_tensor_cores_and_fit(glr_on_blackwell):
    kernels = glr_on_blackwell("float16")
    for stage in ("reverse_scan", "wy_kernel", "wy_vjp"):
        usages = [kernel.usage for kernel in kernels if stage in kernel.name]
        assert usages, stage
        assert all(use.mma == "tcgen05.mma" and 0 < use.tmem_columns <= 512 for use in usages)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("location", "dtype", "dims"),
    [
        (str(HERE / "planted_tmem.py"), "float16", {"N": 128}),
        ("glr_bwd", "bfloat16", {"K": 64, "V": 64}),
    ],
)
def test_the_figures_are_those_that_the_card_reports(location, dtype, dims, monkeypatch, tmp_path):
    arch = "sm_{}{}".format(*torch.cuda.get_device_capability())
    if arch not in ARCHITECTURES:
        pytest.skip(f"no limits are listed for {arch}")
    cache.steady_keys()
    loaded, load_handles = {}, CompiledKernel._init_handles

    def noting(kernel):
        load_handles(kernel)
        loaded[kernel.hash] = kernel.n_regs, 4 * kernel.n_spills, kernel.metadata.shared

    monkeypatch.setattr(CompiledKernel, "_init_handles", noting)
    (target,) = load(Source(location))
    case = case_of(target, dims, dtype=dtype)
    call = build_call(target, case, "cuda:0")
    inputs = call.bind(lambda name, arg: arg.values.clone().requires_grad_(name in call.grad))
    outputs = [out for out in places.outputs_of(target(**inputs)) if out.requires_grad]
    if outputs:
        torch.autograd.backward(outputs, [torch.ones_like(out) for out in outputs])

    with emulating([arch], Source(location), tmp_path) as (emulator,):
        answer = emulator.ask("survey", target.name, case=case.to_json())
    usages = {kernel["key"]: Usage(**kernel["usage"]) for kernel in answer["kernels"]}
    assert usages
    for key, usage in usages.items():
        assert loaded[key] == (usage.registers, usage.spill_bytes, usage.shared_bytes)
    limit = torch.cuda.get_device_properties(0).shared_memory_per_block_optin
    assert ARCHITECTURES[arch].shared_bytes == limit


@pytest.mark.parametrize(
    ("change", "arch", "resource"),
    [
        ({"shared_bytes": 232_448, "tmem_columns": 512}, "sm_100", None),
        ({"shared_bytes": 232_449}, "sm_100", "shared"),
        ({"shared_bytes": 101_377}, "sm_120", "shared"),
        ({"tmem_columns": 544}, "sm_100", "tmem"),
        ({"threads": 2048}, "sm_90", "threads"),
        ({"threads": 1024, "registers": 64}, "sm_90", None),
        ({"threads": 384, "registers": 169}, "sm_90", "registers"),  # Rounded up to 176.
    ],
)
def test_limits(change, arch, resource):
    usage = replace(Usage(32, 0, 0, 0, 128, False, None), **change)
    assert getattr(usage.overrun("k", ARCHITECTURES[arch]), "resource", None) == resource


def test_names_of_architectures(cli):
    assert architectures(["sm_100a", "SM_90, sm_100"]) == ["sm_90", "sm_100"]
    with pytest.raises(UsageError, match="known: sm_80"):
        architectures("blackwell")
    for command in ("resources", "run"):
        said = cli(command, "--target", "glr_bwd", "--arch", "sm100", code=2)
        assert "did you mean 'sm_100'?" in said
