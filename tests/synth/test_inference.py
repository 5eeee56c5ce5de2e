"""What is inferred from a reference module, and the target that is made of it."""

import pytest

from fuzzkern.synth.reference import Reference
from fuzzkern.synth.survey import survey
from fuzzkern.synth.target import module_target
from fuzzkern.synth.task import Task
from tests.audit.pairs import reference
from tests.support import broken, verdict_on


def plan_of(tmp_path, source):
    (tmp_path / "reference.py").write_text(source)
    return survey(Task(tmp_path / "reference.py"), "cpu", 2**31, lambda: None)


def test_ties_come_from_names_arithmetic_and_the_reference(tmp_path):
    sizes = """
        batch = 64
        side, kernel, groups = 512, 3, 8
        def get_inputs(): return [torch.rand(batch, 64, side, 2 * side).cuda(), 0.5]
        def get_init_inputs(): return [64, 128, kernel, groups]
    """
    init = "self.conv, self.norm = nn.Conv2d(n, m, k), nn.GroupNorm(g, m)"
    forward = "return self.norm(self.conv(x)) * scale, x.argmax(1)"
    source = reference(forward, sizes, options="n, m, k, g", init=init, inputs="x, scale")
    plan = plan_of(tmp_path, source)
    assert plan.declared == {"batch": 64, "side": 512, "size_64": 64, "size_128": 128}
    assert plan.arguments["x"].shape == ["batch", "size_64", "side", "2*side"]
    assert plan.state["conv_weight"].shape == ["size_128", "size_64", "3", "3"]
    assert (plan.sizes["side"].low, plan.sizes["size_128"].step) == (3, 8)
    assert (plan.outputs, plan.precision) == (["dtype", "int64"], "tf32 convolutions")
    assert plan.arguments["scale"].shape is None


def test_a_width_is_tied_to_its_multiple(tmp_path):
    sizes = "def get_inputs(): return [torch.rand(4, 3, 32)]\ndef get_init_inputs(): return [96]"
    parts = {"options": "n", "init": "self.linear = nn.Linear(n, 2, bias=False)"}
    source = reference("return self.linear(x.flatten(1))", sizes, **parts)
    plan = plan_of(tmp_path, source)
    assert plan.arguments["x"].shape[2] == "size_32"
    assert plan.state["linear_weight"].shape == ["2", "3*size_32"]


def test_a_size_that_the_model_reads_from_a_global_stays_as_declared(tmp_path):
    assert plan_of(tmp_path, reference("return x.view(-1, 1, width)[:, 0] + x")).declared == {
        "rows": 8
    }


@pytest.mark.parametrize(("factor", "gates"), [(1, []), (2, ["CMP-01:value"])])
def test_a_module_is_the_reference_of_any_kernel(tmp_path, factor, gates):
    plan = plan_of(tmp_path, reference("return x.relu()"))
    module = Reference(Task(tmp_path / "reference.py"), plan)
    target = module_target("relu", module, lambda x, **_: x.relu() * factor, ValueError, __file__)
    assert verdict_on(target).outcome == "judged"
    assert broken(target) == gates
