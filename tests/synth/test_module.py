"""`fk.module`: shared parameters, their gradients, and updated buffers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fuzzkern as fk
from fuzzkern.synth.formulas import formula_for
from fuzzkern.synth.module_target import module
from tests.support import case_of, verdict_on, write_harness

ROWS = {"inputs": {"x": fk.tensor("M N")}, "dims": {"M": (2, 16), "N": (1, 48)}, "grad": ["x"]}


def wrong_places(target, device, **fields):
    verdict = verdict_on(target, case_of(target, **fields), device)
    assert verdict.outcome == "judged", verdict.note
    return [violation.place for violation in verdict.violations]


class Scaled(torch.autograd.Function):
    """The identity, with a gradient that is a little too large."""

    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad * 1.001)


class Norm(nn.Module):
    def __init__(self, N, spoil=lambda x: x):
        super().__init__()
        self.beta, self.gamma = nn.Parameter(torch.zeros(N)), nn.Parameter(torch.ones(N))
        self.spoil = spoil

    def forward(self, hidden):
        return F.layer_norm(hidden, self.gamma.shape, self.spoil(self.gamma), self.beta)


def layer_norm(N):
    return nn.LayerNorm(N)


def test_a_wrong_gradient_names_its_parameter(device):
    sound = module(Norm, layer_norm, **ROWS)
    assert (sound.name, sound.grad) == ("Norm", ("x", "weight", "bias"))
    assert wrong_places(sound, device) == []
    faulty = module(lambda N: Norm(N, Scaled.apply), layer_norm, **ROWS)
    assert wrong_places(faulty, device) == ["gradient of weight"]


def test_parameters_do_not_keep_their_initial_values(device):
    squared = module(lambda N: Norm(N, torch.square), layer_norm, **ROWS)
    assert "output 0" in wrong_places(squared, device)
    assert (
        wrong_places(
            module(lambda N: Norm(N, torch.abs), layer_norm, fixed=["weight"], **ROWS), device
        )
        == []
    )


class BatchNorm(nn.BatchNorm1d):
    """Replaces its buffers, where torch's writes to them."""

    correction, always = 1, False

    def forward(self, x):
        mean, variance = x.mean(0), x.var(0, correction=0)
        if not self.training:
            mean, variance = self.running_mean, self.running_var
        if self.training or self.always:
            self.running_mean = self.running_mean.lerp(x.detach().mean(0), 0.1)
            self.running_var = self.running_var.lerp(
                x.detach().var(0, correction=self.correction), 0.1
            )
            self.num_batches_tracked += 1
        return (x - mean) * (variance + self.eps).rsqrt() * self.weight + self.bias


@pytest.mark.parametrize(
    ("fault", "training", "wrong"),
    [
        ({}, 0, []),
        ({}, 1, []),
        ({"correction": 0}, 0, ["running_var"]),
        ({"always": True}, 1, ["running_mean", "running_var", "num_batches_tracked"]),
    ],
)
def test_running_statistics_are_judged_in_both_modes(fault, training, wrong, device):
    kind = type("Faulty", (BatchNorm,), fault)
    target = module(lambda N: kind(N), lambda N: nn.BatchNorm1d(N), **ROWS)
    found = wrong_places(target, device, scalars={"training": not training})
    assert sorted(found) == sorted(f"updated {name}" for name in wrong)


def test_any_buffer_that_the_reference_updates_is_fuzzed(device):
    class Average(nn.Module):
        def __init__(self, N, decay=0.9):
            super().__init__()
            self.decay = decay
            self.register_buffer("average", torch.zeros(N))
            self.register_buffer("ramp", torch.arange(N) / N)

        def forward(self, x):
            self.average.mul_(self.decay).add_(x.detach().mean(0), alpha=0.1)
            return x * self.ramp

    assert wrong_places(module(Average, Average, **ROWS), device) == []
    faulty = module(lambda N: Average(N, 0.8), Average, **ROWS)
    assert wrong_places(faulty, device) == ["updated average"]


class Gated(nn.Module):
    def __init__(self, N, bias=False):
        super().__init__()
        self.gate, self.up = nn.Linear(N, 2 * N + 1, bias), nn.Linear(N, 2 * N + 1, False)

    def forward(self, x):
        return F.silu(self.gate(x)) * self.up(x)


class Packed(nn.Module):
    def __init__(self, N):
        super().__init__()
        self.both = nn.Parameter(torch.randn(N, 4 * N + 2))

    def forward(self, x):
        gate, up = (x @ self.both).chunk(2, -1)
        return F.silu(gate) * up


def test_a_packed_parameter_needs_a_mapping(device):
    with pytest.raises(fk.HarnessError, match=r'both .* parameters=\{"both"'):
        module(Packed, Gated, **ROWS)
    packing = {"both": lambda gate_weight, up_weight: torch.cat([gate_weight, up_weight]).T}
    target = module(Packed, Gated, parameters=packing, **ROWS)
    assert target.inputs["up_weight"].shape == ("2*N+1", "N")
    assert wrong_places(target, device) == []


def test_renamed_and_transposed_weights_are_matched_by_their_values(device):
    class Renamed(nn.Module):
        def __init__(self, N):
            super().__init__()
            first, second = (nn.Linear(N, 2 * N + 1, False).weight.detach().T for _ in range(2))
            self.w3, self.w1 = nn.Parameter(second.contiguous()), nn.Parameter(first.contiguous())

        def forward(self, x):
            return F.silu(x @ self.w1) * (x @ self.w3)

    assert wrong_places(module(Renamed, Gated, **ROWS), device) == []


def test_an_option_may_add_a_parameter(device):
    target = module(
        Gated, Gated, **ROWS | {"inputs": {**ROWS["inputs"], "bias": fk.choice(False, True)}}
    )
    assert "gate_bias" in target.grad
    for bias in (False, True):
        assert wrong_places(target, device, scalars={"bias": bias, "training": True}) == []


def test_tied_weights_stay_tied(device):
    def tied(N):
        layers = nn.Sequential(nn.Linear(N, N), nn.Tanh(), nn.Linear(N, N))
        layers[2].weight = layers[0].weight
        return layers

    target = module(tied, tied, **ROWS)
    given = {name: torch.ones((1, 1) if "weight" in name else 1) for name in target.grad}
    given |= {"x": torch.zeros(1, 1), "_0_weight": torch.full((1, 1), 3.0)}
    assert target(**given, N=1, training=True).item() == pytest.approx(3 * 0.761594 + 1)
    assert wrong_places(target, device) == []


class TwoScales(nn.Module):
    def __init__(self, N, names=("a", "b")):
        super().__init__()
        for name in names:
            setattr(self, name, nn.Parameter(torch.ones(N)))

    def forward(self, x):
        first, second = self.parameters()
        return x * first + second


@pytest.mark.parametrize(
    ("make", "reference", "options", "message"),
    [
        (lambda N: TwoScales(N, "pq"), TwoScales, {}, "not clear which tensor .* reference's a"),
        (Norm(4), layer_norm, {}, "must be a function that builds"),
        (lambda width: Norm(width), layer_norm, {}, "unknown dim or input 'width'"),
        (lambda N: N, layer_norm, {}, "must return an nn.Module, not int"),
        (Norm, layer_norm, {"parameters": {"gama": "weight"}}, "'gama'"),
        (Norm, layer_norm, {"parameters": {"gamma": "wait"}}, "'wait'"),
        (Norm, layer_norm, {"fixed": ["wait"]}, "fixed names an unknown"),
        (Norm, layer_norm, {"grads": ["x"]}, "unknown argument 'grads'"),
        (Norm, layer_norm, {"inputs": {"x": fk.tensor("N"), "y": fk.tensor("N")}}, "cannot take"),
        (Norm, lambda N: nn.LayerNorm(2 ** (N % 5)), {}, "no formula .* weight"),
    ],
)
def test_a_declaration_that_cannot_hold_names_its_mistake(make, reference, options, message):
    with pytest.raises(fk.HarnessError, match=message):
        module(make, reference, **ROWS | options)


@pytest.mark.parametrize(
    "formula", ["7", "H", "3*H*D", "N//H", "8*N//3", "(N+3)//4", "N+2*H*D", "2*N-1", "N*D//H"]
)
def test_a_formula_is_found_from_examples(formula):
    examples = [{"N": 12 * n + n % 5, "H": 2 + n % 3, "D": 3 + n * n % 7} for n in range(1, 12)]
    assert formula_for([(dims, eval(formula, dict(dims))) for dims in examples]) == formula


def test_a_harness_of_one_module_works_with_the_commands(cli, tmp_path):
    write_harness(
        tmp_path,
        """
        t = fk.module(lambda N: torch.nn.BatchNorm1d(N, momentum=0.2),
                      reference=lambda N: torch.nn.BatchNorm1d(N), dtypes=["float32"],
                      inputs={"x": fk.tensor("M N")}, dims={"M": (2, 4), "N": (1, 4)})
        """,
    )
    cli("run", "--target", tmp_path, "--cases", 2, "--workers", 1, "--device", "cpu", code=1)
    (finding,) = cli.json("findings")
    assert "updated running_" in cli("show", finding["id"])
    assert "still fails" in cli("repro", finding["id"], "--device", "cpu", code=1)
