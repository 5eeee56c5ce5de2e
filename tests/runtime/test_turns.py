"""Processes take turns at a device's memory, and a far tensor costs one allocation."""

import contextlib
import threading
import time

import pytest
import torch

import fuzzkern as fk
from fuzzkern.model.case import Layout, Recipe
from fuzzkern.model.clock import Clock
from fuzzkern.model.layouts import FAR, strides
from fuzzkern.model.trace import Unrunnable
from fuzzkern.runtime import memory, turns
from fuzzkern.runtime.forks import Fork, ForkDied
from tests.support import case_of, verdict_on


@pytest.fixture(autouse=True)
def own_lock_files(tmp_path, monkeypatch):
    monkeypatch.setattr(turns, "_FOLDER", str(tmp_path))
    turns._lock_file.cache_clear()
    yield
    turns._lock_file.cache_clear()


def test_turns_do_not_overlap_and_a_busy_holder_starves_nobody():
    order = []

    def work(name):
        for _ in range(4):
            with turns.turn("cpu", Clock()):
                order.append(name)
                time.sleep(0.05)
                order.append(name)

    threads = [threading.Thread(target=work, args=(name,)) for name in "ab"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert order[::2] == order[1::2] and len(order) == 16
    assert len(set(order[:8])) == 2


def test_a_process_that_dies_gives_up_its_turn():
    def die():
        with turns.turn("cpu", Clock()):
            __import__("os")._exit(3)

    with pytest.raises(ForkDied):
        Fork(die, 10).result()
    assert not turns.is_taken("cpu")


def test_a_turn_that_is_never_passed_on_makes_the_case_unrunnable(monkeypatch):
    monkeypatch.setattr(turns, "_LONGEST_WAIT_SECONDS", 0.02)
    with turns.turn("cpu", Clock()):
        assert turns.is_taken("cpu")
        with pytest.raises(Unrunnable, match="locked for too long"), turns.turn("cpu", Clock()):
            pass


def test_a_few_share_a_turn_but_not_with_one_that_needs_the_device_alone(monkeypatch):
    monkeypatch.setattr(turns, "_LONGEST_WAIT_SECONDS", 0.02)

    def has_to_wait(shared):
        try:
            with turns.turn("cpu", Clock(), shared):
                return False
        except Unrunnable:
            return True

    with contextlib.ExitStack() as stack:
        for _ in range(turns.MOST_SHARING):
            assert not has_to_wait(shared=True)
            stack.enter_context(turns.turn("cpu", Clock(), shared=True))
            assert has_to_wait(shared=False)
        assert has_to_wait(shared=True)
    with turns.turn("cpu", Clock()):
        assert has_to_wait(shared=True)


def test_poison_lies_round_each_far_row_and_where_a_wrapped_offset_lands():
    like = torch.empty(7, 5, dtype=torch.float16)
    far = strides(Layout(far=1), like.shape)
    buffer = memory.Buffer("x", like, far, 0xFF)
    memory._poison_near(buffer._raw, buffer.region, 0xFF)
    first = (buffer.region.address - buffer.region.buffer[0]) // 2
    assert 6 * far[0] >= FAR
    offsets = [-1, 34, 3 * far[0] - 1, 6 * far[0] + 5, 6 * far[0] + 4 - 2 * FAR]
    halves = buffer._raw.view(torch.float16)
    assert all(halves[first + offset].isnan() for offset in offsets)
    assert halves[first + far[0] // 2] == 0


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", [lambda x: x * 2, lambda x: x[:, :1]])
def test_the_runs_of_a_far_case_share_one_allocation_and_free_it(kernel):
    inputs, dims = {"x": fk.tensor("M N")}, {"M": 5, "N": 8}
    target = fk.target(reference=kernel, inputs=inputs, dims=dims, name="t")(kernel)
    case = case_of(target, dtype="float16").with_recipe("x", Recipe(Layout(far=1)))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    verdict = verdict_on(target, case, "cuda")
    assert (verdict.outcome, verdict.violations) == ("judged", ())
    assert 8 * 2**30 < torch.cuda.max_memory_allocated() < before + 9 * 2**30
    assert torch.cuda.memory_reserved() < before + 2**30
