"""`fk.record`: what it watches, and that what it writes loads and runs."""

import gc
import importlib
import json
import sys
import textwrap
import weakref
from functools import partial

import pytest
import torch

import fuzzkern as fk
from fuzzkern.fuzzer.nominal import completed
from fuzzkern.fuzzer.seeds import seed_cases
from fuzzkern.harness.loading import load
from fuzzkern.harness.sources import Source
from fuzzkern.infer import hosts, recording
from fuzzkern.infer.loading import definitions
from tests.support import verdict_on

LIBRARY = """
import torch

def gather(table, ids, cu_seqlens, *, scale=1.0, mode="sum"):
    rows = table[ids.long()].float() * scale
    return torch.stack([rows[a:b].sum(0) / int(b - a) for a, b in cu_seqlens.unfold(0, 2, 1)])

class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, upstream):
        return upstream.mul_(2 * ctx.saved_tensors[0])

square = Square.apply

class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.shift = torch.nn.Parameter(torch.ones(6)), 0.5

    def forward(self, x):
        return x * self.weight + self.shift

@torch.library.custom_op("fuzzkern_recorded::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x

twice.register_fake(lambda x: 2 * x)
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("program")
    (folder / "recorded_library.py").write_text(LIBRARY)
    sys.path.insert(0, str(folder))
    yield importlib.import_module("recorded_library")
    sys.path.remove(str(folder))


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "hosting", partial(hosts.hosting, isolate=False))
    torch.manual_seed(0)
    return tmp_path / "harness.py"


def passing_targets(path, device):
    """The harness's targets, each of which has passed its nominal case and its seeds."""
    targets = {target.name: target for target in load(Source(str(path)))}
    for name, target in targets.items():
        seeds = seed_cases(Source(str(path), name), target.domain, pytest.fail)
        assert seeds
        for case in (None, *(completed(seed, target.domain) for seed in seeds)):
            verdict = verdict_on(target, case, device)
            assert (verdict.outcome, verdict.violations) == ("judged", ()), name
    return targets


def test_it_sees_calls_through_any_alias_and_writes_targets_that_pass(library, path, device):
    gather, module, code = library.gather, library.Scale().to(device), library.gather.__code__
    x = torch.randn(6, 5, device=device).T.requires_grad_()
    references = {library.Square: lambda x: torch.pow(x, 2)}
    with fk.record(gather, library.Square, module, library.twice, write=path, reference=references):
        for count, scale in ((7, 0.5), (10, 0.25)):
            ids = torch.randint(13, (count,), device=device)
            cu_seqlens = torch.tensor([0, 2, 3, count], device=device)
            gather(torch.randn(13, 3, device=device), ids, cu_seqlens, scale=scale, mode='"; 1/0')
        library.square(module(x)).sum().mul(2).item()
        torch.ops.fuzzkern_recorded.twice(x.detach().half())
    assert gather.__code__ is code
    targets = passing_targets(path, device)
    assert list(targets) == ["gather", "Square", "Scale", "twice"]
    assert targets["gather"].inputs["scale"].labels == (0.5, 0.25)
    assert targets["Square"].inplace == {"upstream"}
    assert targets["Scale"].grad == ("weight", "x")
    assert targets["twice"].domain.dtypes == ("float16",)
    seeds = json.loads(path.with_suffix(".seeds.json").read_text())["gather"]
    assert [max({*seed["dims"].values()} - {13}) for seed in seeds] == [7, 10]


def test_it_holds_no_tensor_alive(library, path):
    with fk.record(library.Scale, write=path):
        module, x = library.Scale(), torch.randn(3, 6)
        alive = [weakref.ref(each) for each in (x, module.weight, module(x))]
        del module, x
        gc.collect(0)
        assert [reference() for reference in alive] == [None] * 3


def test_a_scripts_definitions_load_without_its_program(tmp_path):
    script = """
        import math
        FACTOR = math.sqrt(4)
        def scaled(x):
            loss = x * FACTOR
            return loss
        loss = 1 / 0
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    assert definitions(tmp_path / "train.py", "scaled").scaled(3) == 6


def test_it_refuses_before_the_program_runs_what_it_could_not_write(library, path):
    weight = torch.ones(3)
    with pytest.raises(fk.UsageError, match="cannot import a Tensor"):
        fk.record(library.gather, write=path, reference=lambda x: x * weight).__enter__()
    with pytest.raises(fk.UsageError, match="cannot watch"):
        fk.record(partial(library.gather), write=path).__enter__()
    path.write_text("mine")
    with pytest.raises(fk.UsageError, match="did not write it"):
        fk.record(library.gather, write=path).__enter__()
    assert path.read_text() == "mine" and library.gather.__code__.co_name == "gather"


def test_no_call_is_an_error_and_no_file(library, path):
    with (
        pytest.raises(fk.UsageError, match="gather was never called"),
        fk.record(library.gather, path),
    ):
        pass
    assert not path.exists()
