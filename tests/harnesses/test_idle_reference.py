"""An in-place reference may have nothing to do on some case, as on a batch of padding."""

import pytest

import fuzzkern as fk
from tests.support import broken, write_harness


def write_tokens(cache, slots):
    for slot in slots.tolist():
        if slot >= 0:
            cache[slot] = 1


def write_padding_too(cache, slots):
    cache[slots] = 1


@pytest.mark.parametrize(("kernel", "right"), [(write_tokens, True), (write_padding_too, False)])
def test_the_kernel_must_then_change_nothing(kernel, right, device):
    inputs = {"cache": fk.tensor("8"), "slots": fk.tensor("2", "int64", range=(-1, -1))}
    target = fk.target(reference=write_tokens, inputs=inputs, inplace=["cache"])(kernel)
    assert broken(target, device=device) == ([] if right else ["CMP-01:value"])


def test_one_that_never_does_anything_is_a_harness_error(fuzz, tmp_path):
    harness = """
        @fk.target(reference=lambda x: None, inputs={"x": fk.tensor("4")}, inplace=["x"])
        def double(x):
            x *= 2
    """
    with pytest.raises(fk.HarnessError, match="returns no tensor and updates no input"):
        fuzz(write_harness(tmp_path, harness), cases=1)
