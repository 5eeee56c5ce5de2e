"""The order in which builds are compiled, with no process."""

from fuzzkern.campaign.compile_queue import ColdCase, CompileQueue
from fuzzkern.model.case import Case


def offer(queue, key, paths=("BLOCK=64",), hints=("n:16",), target="t", size=1, source=True):
    build = {
        "key": key,
        "paths": [*paths],
        "hints": [*hints],
        "source": {"k": 1} if source else None,
    }
    case = Case({"N": size}, "float32")
    queue.offer(ColdCase(target, case, None, None, builds=[build]), key)
    return case


def compile_all(queue, most=1000):
    done = []
    while len(done) < most and (step := queue.next_step(patience=0)):
        done.append(step[0].key)
        queue.finish(step[0], seconds=1)
    return done


def warmed():
    queue = CompileQueue()
    offer(queue, "nominal", size=0)
    compile_all(queue)
    queue.take_ready("t")
    return queue


def test_new_constants_come_before_new_alignments_and_those_before_popular_builds():
    queue = warmed()
    for _ in range(9):
        offer(queue, "popular")
    offer(queue, "dim of 1", hints=["n=1"])
    offer(queue, "large", paths=["BLOCK=4096"])
    offer(queue, "large too", paths=["BLOCK=4096"], size=2)
    order = compile_all(queue)
    assert order[0].startswith("large") and order[1] == "dim of 1"


def test_a_build_that_one_case_wants_is_not_starved_by_popular_ones():
    queue = warmed()
    for number in range(50):
        for _ in range(5):
            offer(queue, f"popular {number}")
    offer(queue, "rare")
    first = compile_all(queue, most=2)
    assert "rare" in first and any(key.startswith("popular") for key in first)


def test_a_full_backlog_keeps_what_opens_new_code():
    queue = warmed()
    offer(queue, "large", paths=["BLOCK=4096"])
    for number in range(1000):
        offer(queue, f"dull {number}")
    order = compile_all(queue)
    assert order[0] == "large" and len(order) < 300


def test_a_case_comes_back_once_compiled_and_its_next_kernel_goes_first():
    queue = warmed()
    case = offer(queue, "forward", size=5)
    assert queue.take_ready("t") == []
    compile_all(queue)
    assert queue.take_ready("t") == [case]
    offer(queue, "backward", size=5)
    offer(queue, "large", paths=["BLOCK=4096"])
    assert compile_all(queue) == ["backward", "large"]


def test_a_starting_case_is_compiled_and_given_back_ahead_of_drawn_ones():
    queue = warmed()
    offer(queue, "earlier", size=2)
    compile_all(queue)
    offer(queue, "large", paths=["BLOCK=4096"])
    for size in range(10, 20):
        offer(queue, "shared", size=size)
    seed = Case({"N": 7}, "float32")
    queue.offer(ColdCase("t", seed, None, None, is_start=True), "shared")
    assert compile_all(queue) == ["shared", "large"]
    assert queue.take_ready("t")[0] == seed


def test_targets_share_the_workers():
    queue = CompileQueue()
    for number in range(6):
        offer(queue, f"a{number}", target="a")
    offer(queue, "b0", target="b")
    assert "b0" in compile_all(queue, most=2)


def test_a_case_is_run_if_its_build_is_declined_or_cannot_be_sent():
    queue = CompileQueue()
    offer(queue, "declined")
    request, build = queue.next_step(0)
    queue.finish(request, 0, is_done=False)
    assert build and queue.next_step(0) == (request, None)
    offer(queue, "unsent", source=False)
    assert queue.next_step(0)[1] is None
