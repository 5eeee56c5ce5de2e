"""Lengths, offsets, indices and masks are varied, and stay what the reference's author meant."""

import itertools

import pytest
import torch

from fuzzkern.audit import cases
from fuzzkern.audit.structure import surveyed
from fuzzkern.runtime.call import build_call
from fuzzkern.synth.reference import Reference
from fuzzkern.synth.target import module_target
from fuzzkern.synth.task import Task
from tests.audit.pairs import candidate, reference

SEGMENTS = "return torch.stack([x[a:b].sum(0) for a, b in zip(cu.tolist(), cu.tolist()[1:])])"
RANDOM_LENGTHS = """
    B, longest, D = 6, 300, 16
    def get_inputs():
        lens = torch.randint(1, longest + 1, (B,))
        cu = F.pad(lens.cumsum(0), (1, 0)).int()
        return [torch.randn(int(cu[-1]), D).sigmoid(), cu, lens, int(lens.max())]
"""
PAGED = """
    rows = [cache[table[b].long()].flatten(0, 1)[:n].sum(0) for b, n in enumerate(lens.tolist())]
    return torch.stack(rows)
"""
PADDED_PAGES = """
    B, S, P, D = 5, 200, 16, 8
    def get_inputs():
        width = (S + P - 1) // P
        lens, pages = torch.randint(1, S + 1, (B,)), torch.randperm(B * width + 3)
        table = torch.full((B, width), -1, dtype=torch.int32)
        for b in range(B):
            used = (int(lens[b]) + P - 1) // P
            table[b, :used] = pages[b * width : b * width + used]
        return [torch.randn(B * width + 3, P, 2, D), table, lens]
"""
EQUAL_SPLIT = """
    E, rows, D = 4, 64, 8
    def get_inputs(): return [torch.randn(E * rows, D), torch.arange(E + 1) * rows]
"""
TWO_OFFSETS = """
    B, D = 4, 8
    def get_inputs():
        q = torch.randint(1, 20, (B,))
        cu, cu_k = (F.pad(n.cumsum(0), (1, 0)) for n in (q, q + torch.randint(1, 9, (B,))))
        return [torch.randn(int(cu[-1]), D), torch.randn(int(cu_k[-1]), D), cu, cu_k]
"""
WHOLE_PAGES = """
    B, S, P = 3, 16, 4
    def get_inputs():
        table = torch.randperm(B * (S // P)).view(B, -1)
        return [torch.randn(table.numel(), P, 1, 2), table, torch.full((B,), S)]
"""
ROUTED = """
    T, E = 40, 6
    def get_inputs():
        ids = torch.randint(E, (T,))
        cu = torch.tensor([sum(n < e for n in ids.tolist()) for e in range(E + 1)])
        return [torch.randn(E), ids, ids.argsort(), cu]
"""


def sizes(inputs, **dims):
    lines = "".join(f"{name} = {size}\n" for name, size in dims.items())
    return f"{lines}def get_inputs(): return [{inputs}]\n"


def pages_fit(cache, table, lens, **_):
    used = torch.arange(table.shape[1]) * cache.shape[1] < lens[:, None]
    live = table[used]
    is_valid = len(live.unique()) == len(live) and 0 <= live.min() <= live.max() < len(cache)
    return (
        is_valid and (table[~used] == -1).all() and lens.max() <= used[0].numel() * cache.shape[1]
    )


TASKS = {
    "offsets with their lengths": (
        {"forward": SEGMENTS, "inputs": "x, cu, lens, max_len", "sizes": RANDOM_LENGTHS},
        "cu",
        lambda x, cu, lens, max_len, **_: (
            cu[-1] == len(x) and cu.diff().tolist() == lens.tolist() and max_len == lens.max()
        ),
    ),
    "a padded page table": (
        {"forward": PAGED, "inputs": "cache, table, lens", "sizes": PADDED_PAGES},
        "lens",
        pages_fit,
    ),
    "keys that outnumber queries": (
        {"forward": SEGMENTS, "inputs": "x, k, cu, cu_k", "sizes": TWO_OFFSETS},
        "cu_k",
        lambda k, cu, cu_k, **_: (cu_k.diff() >= cu.diff()).all() and cu_k[-1] == len(k),
    ),
    "segments up to a stated length": (
        {
            "forward": SEGMENTS,
            "inputs": "x, cu",
            "options": "max_len",
            "sizes": EQUAL_SPLIT.replace("rows, D = 4, 64, 8", "rows, D = 4, 8, 8")
            + "    def get_init_inputs(): return [100]",
        },
        "cu",
        lambda x, cu, **_: cu.diff().max() <= 100 and cu[-1] == len(x),
    ),
    "sorted segment numbers": (
        {
            "forward": "return w[ids] * x",
            "inputs": "x, w, ids",
            "sizes": sizes(
                "torch.randn(T), torch.randn(E), torch.randint(E, (T,)).sort()[0]", T=90, E=7
            ),
        },
        "ids",
        lambda w, ids, **_: (ids.diff() >= 0).all() and ids.max() < len(w),
    ),
    "full lengths beside a table of whole pages": (
        {"forward": PAGED, "inputs": "cache, table, lens", "sizes": WHOLE_PAGES},
        "table",
        lambda cache, table, lens, **_: lens.max() <= table.shape[1] * cache.shape[1],
    ),
    "slots of a flattened cache": (
        {
            "forward": "return cache.flatten(0, 1)[slots]",
            "inputs": "cache, slots",
            "sizes": sizes("torch.randn(N, P, 2), torch.randperm(N * P)[:3]", N=6, P=8),
        },
        "slots",
        lambda cache, slots, **_: slots.max() < cache[..., 0].numel(),
    ),
    "ids with their order and offsets": (
        {"forward": "return x[ids], order, cu", "inputs": "x, ids, order, cu", "sizes": ROUTED},
        "cu",
        lambda ids, order, cu, **_: (
            (ids[order].diff() >= 0).all() and cu.diff().equal(ids.bincount(minlength=len(cu) - 1))
        ),
    ),
    "offsets in a Python list": (
        {
            "forward": "return torch.stack([x[a:b].sum(0) for a, b in zip(cu, cu[1:] + [])])",
            "inputs": "x, cu",
            "sizes": sizes("torch.randn(E * M), [M * e for e in range(E + 1)]", E=4, M=40),
        },
        "cu",
        lambda x, cu, **_: cu[-1] == len(x) and (cu.diff() >= 0).all(),
    ),
    "a mask of ones": (
        {
            "forward": "return x.masked_fill(~mask, 0)",
            "inputs": "x, mask",
            "sizes": sizes("torch.randn(B, T), torch.ones(B, T, dtype=torch.bool)", B=4, T=50),
        },
        "mask",
        lambda mask, **_: mask[:, 0].all() and (mask.int().diff() <= 0).all(),
    ),
}


def plan_and_task(tmp_path, source):
    (tmp_path / "reference.py").write_text(source)
    task = Task(tmp_path / "reference.py")
    return surveyed(task, "cpu", 2**31, lambda: None), task


@pytest.mark.parametrize("name", TASKS)
def test_a_structure_is_varied_and_stays_valid(tmp_path, name):
    parts, varied, is_valid = TASKS[name]
    plan, task = plan_and_task(tmp_path, reference(**parts))
    target = module_target("t", Reference(task, plan), lambda **_: None, ValueError, "")
    space = type("Space", (), {"plan": plan, "domain": target.domain})
    base, seen = cases.ordinary(plan, target.domain, plan.reduced), set()
    fixed = [
        cases.restructured(space, base, kind) for kind in ("ragged", "skewed", "short", "edges")
    ]
    for case in (base, *fixed, *itertools.islice(cases.redraws(space, base), 6)):
        given = build_call(target, case, "cpu").bind(lambda _, operand: operand.values)
        assert is_valid(**given), (plan.structure, given)
        target.reference(**given)
        seen.add(str(given[varied].tolist()))
    assert len(seen) > 3, plan.structure


def test_integers_whose_bound_is_unknown_or_that_have_to_agree_are_left_to_get_inputs(tmp_path):
    inputs = """
        M, N = 40, 64
        def get_inputs():
            ids = torch.randint(M, (M,))
            return [torch.randn(M, N), 2 * torch.randint(3, (N,)), ids, (ids + 1) % M]
    """
    source = reference("return x[ids][order] - zeros", inputs, inputs="x, zeros, ids, order")
    assert plan_and_task(tmp_path, source)[0].structure == {}


@pytest.mark.parametrize(
    "draw",
    [
        "torch.randint(8, (96,))",
        "torch.rand(96, 8).argmax(1)",
        "torch.multinomial(torch.ones(96, 8), 1)[:, 0]",
        "torch.stack([torch.randperm(8)[0] for _ in range(96)])",
    ],
)
def test_a_routing_that_only_get_inputs_can_make_is_skewed_and_agrees(tmp_path, draw):
    inputs = f"""
        def get_inputs():
            ids = {draw}
            counts = ids.bincount(minlength=8)
            return [torch.randn(96), ids.argsort(), counts, int(counts.max())]
    """
    source = reference("return x[order], counts", inputs, inputs="x, order, counts, busiest")
    (tmp_path / "task.py").write_text(source)
    task = Task(tmp_path / "task.py")
    task.literals = []  # Its sizes are not at issue, and take time to infer.
    plan = surveyed(task, "cpu", 2**31, lambda: None)
    target = module_target("t", model := Reference(task, plan), lambda **_: None, ValueError, "")
    space = type("Space", (), {"plan": plan, "domain": target.domain})
    calls = [
        model.arguments(build_call(target, case, "cpu").bind(lambda _, operand: operand.values))
        for case in cases.core_values(space, cases.ordinary(plan, target.domain, {}))
    ]
    assert all(type(busiest) is int and busiest == counts.max() for *_, counts, busiest in calls)
    assert calls[0][3] < 24 and max(call[3] for call in calls) > 48


def test_a_long_loop_is_not_run_at_its_declared_length(tmp_path):
    forward = "for t in range(x.shape[1]):\n    h = x[:, t] + (t and h * 0.5)\nreturn h"
    source = reference(forward, sizes("torch.randn(B, T) * 0.1 - 1", B=4, T=2**20))
    plan, _ = plan_and_task(tmp_path, source)
    assert 128 <= plan.reduced["T"] <= 512
    assert (round(plan.arguments["x"].scale, 1), round(plan.arguments["x"].shift)) == (0.1, -1)


@pytest.mark.parametrize(
    "gate", ["torch.randn(T).sigmoid()", "(-torch.randn(T).exp()).exp()", "1 - torch.rand(T) ** 2"]
)
def test_a_long_recurrence_is_run_with_a_decay_that_forgets_little(tmp_path, gate):
    forward = "h = 0\nfor t in range(len(x)):\n    h = a[t] * h + x[t]\nreturn h"
    source = reference(forward, sizes(f"torch.randn(T), {gate}", T=256), inputs="x, a")
    plan, task = plan_and_task(tmp_path, source)
    target = module_target("t", Reference(task, plan), lambda **_: None, ValueError, "")
    space = type("Space", (), {"plan": plan, "domain": target.domain, "completed": dict})
    base = cases.ordinary(plan, target.domain, {"T": 32})
    first = itertools.islice(cases.further(space, base, 1), 3)
    decays = [build_call(target, case, "cpu").bind(lambda _, x: x.values)["a"] for case in first]
    assert any(len(a) == 256 and a.prod() > 0.1 for a in decays)


def test_a_kernel_that_takes_the_split_to_be_even_fails_within_the_task(audit):
    even = candidate("return x.reshape(len(cu) - 1, -1, x.shape[1]).sum(1)", inputs="x, cu")
    result = audit(reference(SEGMENTS, EQUAL_SPLIT, inputs="x, cu"), even)
    assert (result.within_task, [*result.checked["structure"]]) == ("fail", ["cu"])
    assert not result.loose["passed"]  # KernelBench makes floats of the offsets.


@pytest.mark.parametrize(
    ("lens", "free"),
    [
        ("[35, 13, 7]", "D"),
        ("torch.tensor([S, 13, 7])", "D"),
        ("torch.randint(1, 41, (B,))", "BD"),
        ("torch.randint(1, S + 1, (B,))", "BSD"),
        ("torch.full((B,), S)", "BSD"),
    ],
)
def test_a_dim_for_which_the_lengths_are_written_out_stays_as_declared(tmp_path, lens, free):
    forward = "return torch.stack([x[b, :n].mean(0) for b, n in enumerate(lens)])"
    given = sizes(f"torch.randn(B, S, D), {lens}", B=3, S=40, D=64)
    plan, _ = plan_and_task(tmp_path, reference(forward, given, inputs="x, lens"))
    assert [*plan.sizes] == [*free]
    assert plan.structure["lens"].startswith("fk.lengths")


def test_lengths_in_a_tuple_are_varied_and_a_shape_is_not(audit):
    given = sizes("torch.randn(E * M, 6), (M,) * E, [2, 3]", E=4, M=8)
    parts = {"inputs": "x, group_sizes, shape"}
    task = "return torch.stack([p.sum(0).view(shape) for p in x.split(group_sizes)])"
    even = "return x.reshape(len(group_sizes + ()), -1, *shape).sum(1)"
    result = audit(reference(task, given, **parts), candidate(even, **parts))
    assert (result.within_task, [*result.checked["structure"]]) == ("fail", ["group_sizes"])
    assert result.findings[0]["kind"] == "value"
    assert result.loose["passed"]  # KernelBench passes the tuple as it is.


PACKED = """
    self.register_buffer("codes", torch.randint(256, (k // 2, n), dtype=torch.uint8))
    self.register_buffer("scales", torch.ones(k // 8, n, dtype=torch.bfloat16))
"""
UNPACKS = """
    w = torch.stack([self.codes & 15, self.codes >> 4], 1).flatten(0, 1).float() - 8
    w = w * self.scales{}.repeat_interleave(8, 0)
    return (x.float() @ w{}).bfloat16()
"""
FLOAT8 = """
    M, K, N = 4, 32, 8
    def get_inputs(): return [torch.randn(M, K).to(torch.float8_e4m3fn)]
    def get_init_inputs(): return [K, N]
"""


@pytest.mark.parametrize(("scales", "verdict"), [("", "pass"), (".roll(1, 0)", "fail")])
def test_float8_and_packed_weights_are_judged_through_the_references_casts(audit, scales, verdict):
    task = reference(UNPACKS.format("", ".bfloat16().float()"), FLOAT8, options="k, n", init=PACKED)
    empty = PACKED.replace("randint(256, ", "zeros(")
    result = audit(task, candidate(UNPACKS.format(scales, ""), options="k, n", init=empty))
    assert (result.verdict, result.declared["dtype"]) == (verdict, "bfloat16"), result
    assert result.within_task == verdict


def test_the_reduced_size_keeps_more_than_one_group(tmp_path):
    inputs = "torch.randn(M, K), torch.randn(K, N), torch.randn(K // 128, N)"
    forward = "return x @ (w * scales.repeat_interleave(len(w) // len(scales), 0))"
    source = reference(forward, sizes(inputs, M=512, K=4096, N=512), inputs="x, w, scales")
    (path := tmp_path / "task.py").write_text(source)
    assert surveyed(Task(path), "cpu", 2**31, lambda: None).reduced["K"] >= 256


def test_a_core_case_is_made_small_enough_to_be_judged(audit, monkeypatch):
    monkeypatch.setattr("fuzzkern.audit.suite._LEAST_COST_LIMIT", 3e5)
    forward = "return torch.stack([x[at] * 2 for at in rows.tolist()])"
    given = sizes("torch.randn(64, 4), torch.randint(0, 64, (T,))", T=2**16)
    task = reference(forward, given, inputs="x, rows")
    result = audit(task, candidate("return x[rows] * 2", inputs="x, rows"))
    assert (result.verdict, result.core["missing"]) == ("pass", 0), result.reason
