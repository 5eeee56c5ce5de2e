import pytest
import torch
import triton
import triton.language as tl

from fuzzkern.backends.triton import possible_features, tracing
from fuzzkern.model.trace import SourceLine, Trace


@triton.jit(do_not_specialize=["free"])
def kernel(x, n, free, SIZE: tl.constexpr):
    if x is not None:
        tl.store(x, 1.0, mask=free > 0)


def facts(x, n, size, function=kernel, **settings):
    with tracing(trace := Trace(**settings)):
        function[(1,)](x, n, 16, **size)
    named = (feature.removeprefix("kernel:") for feature in trace.features)
    return {fact for fact in named if not fact[0].isdigit()}


@pytest.mark.parametrize(
    ("offset", "n", "size", "expected"),
    [
        (0, 1, 128, {"n:1", "SIZE=128"}),
        (1, 32, 100, {"x:unaligned", "n:16", "SIZE<128"}),
        (None, 7, "mean", {"x=None", "n:any", "SIZE=mean"}),
    ],
)
def test_each_parameter_is_a_feature_of_its_own(device, offset, n, size, expected):
    x = None if offset is None else torch.zeros(2, device=device)[offset:]
    assert facts(x, n, {"SIZE": size}) == expected


def test_the_autotune_config_is_a_feature(device):
    configs = [triton.Config({"SIZE": size}) for size in (64, 128)]
    tuned = triton.autotune(configs, key=[])(kernel)
    found = facts(torch.zeros(1, device=device), 1, {}, tuned, config=1)
    assert found == {"n:1", "SIZE=128", f"config:{configs[1]}"}


def test_possible_features_name_their_source(device):
    with tracing(trace := Trace()):
        kernel[(1,)](torch.zeros(1, device=device), 1, 1, 128)
    line = kernel.fn.__code__.co_firstlineno + 2
    branch = SourceLine(__file__, line, "if x is not None:")
    store = SourceLine(__file__, line + 1, "tl.store(x, 1.0, mask=free > 0)")
    assert possible_features(trace) == {
        **{f"kernel:{line}:{arm}": branch for arm in ("if", "else")},
        **{f"kernel:{line + 1}:mask:{state}": store for state in ("all", "some", "none")},
    }
