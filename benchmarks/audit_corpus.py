"""Prints a manifest for `fuzzkern audit`: kernels of LLMKernel that passed their own check.

    python -m benchmarks.audit_corpus PATH/TO/LLMKernel > corpus.jsonl

With `--copies`, PATH is KernelBench's level 1, and each reference is paired with a copy of itself.
"""

import argparse
import json
import random
import re
from itertools import chain
from pathlib import Path


def accepted(corpus, level):
    for report in sorted(corpus.glob(f"results/{level}/*/evaluation/eval_*.json")):
        said, problem = json.loads(report.read_bytes()), report.parent.parent
        if said.get("runnable"):
            candidate = problem / "code" / Path(said["candidate_file"]).name
            yield {
                "id": f"{level}/{problem.name}/{candidate.stem}",
                "reference": str(corpus / "KernelBench" / level / f"{problem.name}.py"),
                "candidate": str(candidate),
            }


def drawn(corpus, count, seed):
    """Half from each level, in turns."""
    rng = random.Random(seed)
    halves = [rng.sample([*accepted(corpus, level)], count // 2) for level in ("level1", "level2")]
    return chain.from_iterable(zip(*halves, strict=True))


def copies(folder):
    for path in sorted(folder.glob("*.py")):
        source = re.sub(r"\bModel\b", "ModelNew", path.read_text())
        yield {"id": path.stem, "reference": str(path), "candidate_source": source}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--copies", action="store_true")
    given = parser.parse_args()
    path = given.path.resolve()
    if given.copies and not any(path.glob("*.py")):
        parser.error(f"{path} holds no reference; give KernelBench's level1 folder")
    for row in copies(path) if given.copies else drawn(path, given.count, given.seed):
        print(json.dumps(row))


if __name__ == "__main__":
    main()
