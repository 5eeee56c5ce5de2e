"""The examples of docs/cookbook.md, run as they stand on the page."""

import random
import re

import pytest

from fuzzkern.executors.in_process import InProcessExecutor
from fuzzkern.fuzzer import mutate
from fuzzkern.fuzzer.nominal import nominal_case
from fuzzkern.harness.loading import load
from fuzzkern.harness.sources import Source
from fuzzkern.model.executor import Effort, ExecRequest, verdict_of
from tests.support import ROOT

CASES = 12
IMPORTS, *BLOCKS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/cookbook.md").read_text(), re.S)
EXAMPLES = {re.search(r"^\)\ndef (\w+)", block, re.M)[1]: block for block in BLOCKS}
MISTAKES = {
    "paged_attention": ("v.masked_fill(unused, 0)", "v"),
    "varlen_attention": ("right=True", "right=False"),
    "moe": ("topk_weights[tokens, ranks, None]", "topk_weights[tokens, :1]"),
    "block_scaled_matmul": ("b_scales[:, at]", "b_scales[:, 0]"),
    "fused_adam": ("value=-lr / (1 - 0.9 ** (step + 1))", "value=-lr / (1 - 0.9)"),
    "dropout": (">= p", ">= p / 2"),
}


def verdicts(example, folder, device):
    """Of the nominal case and some fresh ones."""
    path = folder / "example.py"
    path.write_text(IMPORTS + example)
    (target,) = load(Source(str(path)))
    executor = InProcessExecutor(target, "cuda:0" if device == "cuda" else device)
    context = mutate.Context(target.domain, random.Random(0))
    for case in (nominal_case(target.domain), *(mutate.fresh(context) for _ in range(CASES))):
        if not case.is_far:
            yield verdict_of(executor, ExecRequest(case, effort=Effort.SEARCH))


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_is_quiet(name, tmp_path, device):
    found = list(verdicts(EXAMPLES[name], tmp_path, device))
    assert [verdict.violations for verdict in found if verdict.violations] == []
    assert sum(verdict.outcome == "judged" for verdict in found) > 0.75 * CASES


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_mistake_in_it_is_found(name, tmp_path, device):
    right, wrong = MISTAKES[name]
    assert EXAMPLES[name].count(right) == 1
    found = verdicts(EXAMPLES[name].replace(right, wrong), tmp_path, device)
    violation = next(v for verdict in found for v in verdict.violations)
    assert violation.gate in ("CMP-01", "EXC-01", "PRP-01"), violation
