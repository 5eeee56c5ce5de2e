"""Restoring the random generators must not hide what faulted the device."""

from unittest import mock

import pytest
import torch

from fuzzkern.runtime.randomness import seeded


def test_a_generator_that_cannot_be_restored_hides_no_error(monkeypatch):
    generator = mock.Mock()
    generator.set_state.side_effect = RuntimeError("CUDA error: an illegal memory access")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "default_generators", (generator,))
    before = torch.get_rng_state()
    with pytest.raises(KeyError), seeded("cuda:0", 1):
        raise KeyError
    generator.set_state.assert_called_once()
    assert torch.equal(torch.get_rng_state(), before)
