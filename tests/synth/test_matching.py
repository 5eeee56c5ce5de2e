"""Which of a candidate's tensors stand for the reference's, and when that is certain."""

import pytest
import torch
from torch import nn

from fuzzkern.synth import matching, modules
from fuzzkern.synth.plan import State

LAYERS = {"l": lambda: nn.Linear(3, 3), "n": lambda: nn.BatchNorm1d(3)}


def stack(*names):
    return lambda: nn.ModuleDict({name: LAYERS[name[0]]() for name in names})


def matched(reference, candidate):
    def builder(make):
        def build(seed):
            with modules.seeded(seed):
                return make()

        return build

    tensors = modules.tensors_of(reference())
    state = {p: State(p, [], True) for p, x in tensors.items() if modules.is_state(p, x)}
    return matching.match(state, builder(reference), builder(candidate))


def test_renamed_norms_are_known_by_the_layers_that_they_follow():
    match = matched(stack("l1", "n1", "l2", "n2"), stack("la", "nb", "lb", "na"))
    (links,) = match.guesses
    assert (links["n2.running_mean"].path, match.doubt) == ("na.running_mean", "")
    assert all(link.varied for link in links.values())


def test_norms_in_other_places_are_in_doubt_and_the_rest_is_certain():
    match = matched(stack("l1", "n1", "l2", "n2"), stack("na", "la", "nb", "lb"))
    assert "n1.weight" in match.doubt
    assert match.certain.keys() == {"l1.weight", "l1.bias", "l2.weight", "l2.bias"}


@pytest.mark.parametrize("hides_it", [False, True])
def test_a_missing_parameter_is_in_doubt_only_if_it_may_be_held_elsewhere(hides_it):
    def without_bias():
        layer = nn.Linear(3, 4, bias=False)
        layer.more = [torch.randn(4)] if hides_it else []
        return layer

    match = matched(lambda: nn.Linear(3, 4), without_bias)
    assert (match.doubt, [*match.guesses[0]]) == ("bias" * hides_it, ["weight"])


def test_cloned_layers_stand_for_their_namesakes_and_are_varied():
    def encoder():
        layer = nn.TransformerEncoderLayer(4, 2, 6)
        return nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)

    (links,) = matched(encoder, encoder).guesses
    assert all(link.path == path and link.varied for path, link in links.items())


def test_renumbered_layers_are_paired_in_their_order():
    def fused():
        torch.rand(1)  # So that no values are equal.
        return nn.Sequential(*(nn.Linear(3, 3) for _ in range(4)))

    def plain():
        return nn.Sequential(*(part for _ in range(4) for part in (nn.Linear(3, 3), nn.ReLU())))

    match = matched(plain, fused)
    same, transposed = ([g[f"{2 * n}.weight"] for n in range(4)] for g in match.guesses[:2])
    assert [(link.path, link.form) for link in same] == [(f"{n}.weight", "same") for n in range(4)]
    assert match.doubt and {link.form for link in transposed} == {"transposed"}
