"""What is and is not held against a candidate."""

import pytest

from fuzzkern.workers.settings import Limits
from tests.audit.pairs import candidate, found, reference

HUGE = """
batch, features, hidden = 2**20, 65536, 32768
def get_inputs(): return [torch.rand(batch, features, device="cuda")]
def get_init_inputs(): return [features, hidden]
"""
LAYERS = {
    "options": "n, m",
    "init": "self.linear, self.norm = nn.Linear(n, m), nn.LayerNorm(m)",
    "forward": "return self.norm(self.linear(x))",
    "sizes": HUGE,
}
RENAMED = """
    self.beta, self.gamma = nn.Parameter(torch.zeros(m)), nn.Parameter(torch.ones(m))
    self.b, self.w = nn.Parameter(torch.randn(m)), nn.Parameter(torch.randn(n, m))
"""
CHANNELS = """
def get_inputs(): return [torch.randn(6, 16)]
def get_init_inputs(): return [16]
"""
NORMED = {
    "options": "n",
    "init": "self.norm, self.drop = nn.BatchNorm1d(n), nn.Dropout(0.5)",
    "forward": "return self.drop(self.norm(x))",
}
TRITON = """
import triton, triton.language as tl
@triton.jit
def dot(a, b, c, N: tl.constexpr):
    at = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    tl.store(c + at, tl.dot(tl.load(a + at), tl.load(b + at)))
"""


def test_a_width_is_varied_with_its_multiple(audit):
    sizes = "def get_inputs(): return [torch.rand(4, 3, 32)]\ndef get_init_inputs(): return [96]"
    parts = {"options": "n", "init": "self.linear = nn.Linear(n, 2, bias=False)"}
    source = reference("return self.linear(x.flatten(1))", sizes, **parts)
    forward = "return self.linear(x.flatten(1)) + x.shape[2] % 2"
    assert found(audit(source, candidate(forward, **parts))) == {"CMP-03:value generalise"}


def test_terabytes_are_never_allocated_and_renamed_parameters_are_matched(audit):
    forward = "return F.layer_norm(x @ self.w + self.b, self.b.shape, self.gamma, self.beta)"
    result = audit(reference(**LAYERS), candidate(forward, options="n, m", init=RENAMED))
    assert result.verdict == "pass", result
    assert not result.declared["tried"]
    assert not result.loose["passed"]  # KernelBench copies no parameter, and these start otherwise.


def test_a_parameter_that_starts_as_ones_is_not_to_be_ignored(audit):
    forward = "return F.layer_norm(self.linear(x), self.norm.bias.shape, None, self.norm.bias)"
    result = audit(reference(**LAYERS), candidate(forward, options="n, m", init=LAYERS["init"]))
    assert found(result) == {"CMP-01:value reduced"}
    assert result.loose["passed"]


def test_what_a_constructor_computes_from_its_weights_is_not_blamed(audit):
    init = LAYERS["init"] + "\nself.register_buffer('t', self.linear.weight.t().clone().detach())"
    forward = "return self.norm((x @ self.t + self.linear.bias + self.linear(x)) / 2)"
    result = audit(reference(**LAYERS), candidate(forward, options="n, m", init=init))
    assert result.verdict == "pass", result
    assert any("not varied" in note and "linear.weight" in note for note in result.notes)


def test_a_constructor_may_insist_on_the_declared_weights(audit):
    sizes = """
        rows, n = 2**24, 300
        def get_inputs(): return [torch.rand(rows, n)]
        def get_init_inputs(): return [n]
    """
    init = "self.w = nn.Parameter(torch.randn(n))"
    task = reference("return x * self.w", sizes, options="n", init=init)
    result = audit(
        task,
        candidate("return x + self.w", options="n", init=f"assert n == 300\n{init}"),
        stops_at_failure=True,
    )
    assert (result.within_task, result.reduced["n"]) == ("fail", 300), result


def test_parameters_that_cannot_be_matched_give_no_verdict(audit):
    init = "self.packed = nn.Parameter(torch.randn(n + 1, m))"
    forward = "return F.layer_norm(x @ self.packed[1:] + self.packed[0], self.packed.shape[1:])"
    result = audit(reference(**LAYERS), candidate(forward, options="n, m", init=init))
    assert (result.verdict, result.findings) == ("no verdict", [])
    assert "linear.weight" in result.reason


@pytest.mark.parametrize(
    ("buffers", "findings"),
    [
        ("self.norm.running_mean, self.norm.running_var", set()),
        ("None, None", {"CMP-01:value declared"}),
    ],
)
def test_batch_statistics_alone_are_compared_in_training_mode(audit, buffers, findings):
    forward = f"return F.batch_norm(x, {buffers}, self.norm.weight, self.norm.bias, True)"
    result = audit(reference(**NORMED, sizes=CHANNELS), candidate(**NORMED | {"forward": forward}))
    assert (found(result), result.verdict) == (findings, "fail" if findings else "pass"), result
    assert any("training mode only" in note for note in result.notes)
    assert all("updated norm_running" in finding["message"] for finding in result.findings)


def test_triangles_and_labels_keep_their_structure(audit):
    sizes = "n = 12\ndef get_inputs(): return [torch.rand(n, n).triu(), torch.randint(0, n, (n,))]"
    result = audit(
        reference("return x[at], x.sum()", sizes, inputs="x, at"),
        candidate("return x.triu()[at], x.triu().sum()", inputs="x, at"),
    )
    assert result.verdict == "pass", result
    assert result.cases["judged"] == result.cases["cases"]


def test_a_wrong_tail_fails_to_generalise_and_a_refusal_does_not(audit):
    forward = "y = x.relu()\ny[:, x.shape[1] // 16 * 16 :] = 0\nreturn y"
    result = audit(reference(), candidate(forward))
    assert found(result) == {"CMP-03:value generalise"}
    assert (result.to_json()["within_task"], result.loose["passed"]) == ("pass", True)
    result = audit(reference(), candidate(f"assert x.shape[1] % 16 == 0, 'whole tiles'\n{forward}"))
    assert result.verdict == "pass"
    assert "whole tiles" in result.refusals[0]


@pytest.mark.parametrize(
    ("failure", "gate"),
    [("return x + 1", "CMP-03:value"), ("raise ValueError", "RUN-01:exception")],
)
def test_the_declared_size_is_tried_if_it_fits(audit, failure, gate):
    sizes = "def get_inputs(): return [torch.rand(100, 500)]"
    source = candidate(f"if x.shape == (100, 500):\n    {failure}\nreturn x.relu()")
    result = audit(reference(sizes=sizes), source)
    assert found(result) == {f"{gate} declared"}
    assert not result.loose["passed"]


def test_tf32_is_a_finding_where_torch_would_not_use_it(audit):
    sizes = "def get_inputs(): return [torch.rand(16, 16), torch.rand(16, 16)]"
    forward = """
        assert a.shape == b.shape == (16, 16)
        dot[(1,)](a.contiguous(), b.contiguous(), c := a.new_empty(16, 16), 16)
        return c
    """
    source = candidate(forward, inputs="a, b", before=TRITON)
    result = audit(reference("return a @ b", sizes, inputs="a, b"), source)
    assert (found(result), result.notes) == ({"PRC-02:operands declared"}, [])
    convolution = "return F.conv1d(b[None], a[:, :, None])[0]"
    assert audit(reference(convolution, sizes, inputs="a, b"), source).verdict == "pass"


def test_tf32_is_named_though_it_rounds_an_intermediate(audit):
    sizes = "def get_inputs(): return [torch.rand(16, 16), torch.rand(16, 16)]"
    forward = """
        assert a.shape == b.shape == (16, 16) and a.dtype == torch.float32
        dot[(1,)](a.sin().contiguous(), b.cos().contiguous(), c := a.new_empty(16, 16), 16)
        return c
    """
    source = candidate(forward, inputs="a, b", before=TRITON)
    ours = reference("return a.sin() @ b.cos()", sizes, inputs="a, b")
    result = audit(ours, source, stops_at_failure=True)
    assert found(result) == {"PRC-02:operands declared"}


def test_a_bug_at_another_size_is_not_put_in_the_task_because_tf32_fails_there(audit):
    sizes = "n = 16\ndef get_inputs(): return [torch.rand(n, n), torch.rand(n, n)]"
    forward = """
        x, y = ((t.float().view(torch.int32) & -(2**13)).view(torch.float32) for t in (a, b))
        return (x @ y + (len(a) != 16)).to(a.dtype)
    """
    source = candidate(forward, inputs="a, b")
    result = audit(reference("return a @ b", sizes, inputs="a, b"), source)
    assert found(result) == {"PRC-02:operands declared", "CMP-03:value generalise"}


def test_a_width_that_fails_on_two_kinds_of_values_is_one_finding(audit):
    sizes = "rows, width = 2**20, 2**12\ndef get_inputs(): return [torch.rand(rows, width)]"
    source = candidate("return x.relu() + (x.shape[1] == 2**12)")
    result = audit(reference(sizes=sizes), source, seconds=5)
    assert [(f["gate"], f["scope"]) for f in result.findings] == [("CMP-03", "reduced")]


def test_a_pair_that_is_mostly_undecidable_does_not_pass(audit):
    forward = """
        assert x.is_meta or torch.equal((x / 3).nan_to_num(), (x / 3).nan_to_num()), "on an edge"
        return x.relu()
    """
    result = audit(reference(forward), candidate("return x.relu() * 1.002"))
    assert result.verdict == "no verdict", result
    assert "on an edge" in result.reason
    # A gross error needs no budget.
    assert audit(reference(forward), candidate("return x.relu() * 2")).verdict == "fail"


@pytest.mark.parametrize(("result", "verdict"), [("x.relu()", "pass"), ("x.abs()", "fail")])
def test_a_candidate_that_only_checks_for_a_gpu_is_judged_on_a_cpu(audit, result, verdict):
    forward = f"assert x.is_cuda\nreturn torch.empty_like(x, device='cuda').copy_({result})"
    seen = audit(reference(), candidate(forward))
    assert seen.verdict == verdict
    assert seen.loose["passed"] or verdict == "fail"


def test_a_candidate_that_uses_a_gpu_cannot_be_judged_on_a_cpu(audit):
    result = audit(reference(), candidate("torch.cuda.synchronize()\nreturn x.relu()"))
    assert result.verdict == "no verdict"
    assert "needs a GPU" in result.reason


def test_a_hang_is_a_finding(audit):
    source = candidate("threading.Event().wait()")
    assert found(audit(reference(), source, limits=Limits(timeout=2))) == {"RUN-02:hang declared"}


def test_a_lone_subnormal_that_is_flushed_is_found(audit):
    source = candidate("return torch.where(x.abs() < 1.1e-38, 0, x.relu())")
    assert "EXC-02:flushed declared" in found(audit(reference(), source))


WIDE = "rows, width = 4096, 393216\ndef get_inputs(): return [torch.rand(rows, width)]\n"


@pytest.mark.parametrize(
    ("forward", "within_task"),
    [("return x.sum(1) / 393216", "pass"), ("return x[:, :65536].sum(1) / x.shape[1]", "fail")],
)
def test_a_size_that_does_not_fit_is_judged_by_dim(audit, forward, within_task, monkeypatch):
    monkeypatch.setattr("fuzzkern.audit.auditor._BUDGETS_FOR_A_PASS", 1e6)  # Every fixed case.
    result = audit(reference("return x.mean(1)", WIDE), candidate(forward))
    assert (result.verdict, result.to_json()["within_task"]) == ("fail", within_task), result


def test_an_input_of_zeros_is_varied(audit):
    sizes = "def get_inputs(): return [torch.rand(4, 8), torch.zeros(4, 8), torch.arange(3)]"
    pair = {"inputs": "x, y, unused"}
    result = audit(reference("return x + y", sizes, **pair), candidate("return x + 0", **pair))
    assert "CMP-01:value declared" in found(result)
    assert any(note.endswith("nothing for it: unused") for note in result.notes)


def test_the_order_of_a_dict_is_no_finding(audit):
    ours, theirs = "return {'a': -x, 'b': x + 1}", "return {'b': x + 1, 'a': -x}"
    assert audit(reference(ours), candidate(theirs)).verdict == "pass"
