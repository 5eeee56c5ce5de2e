"""Prints findings of an audit, drawn by seed, to be checked against their kernels' source.

python -m benchmarks.audit_sample WORKDIR [--count 30] [--seed 0]
"""

import argparse
import json
import random
from pathlib import Path

from fuzzkern.audit.batch import Journal
from fuzzkern.store.workdir import Workdir


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workdir", type=Path)
    parser.add_argument("--count", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    results = sorted(Journal(Workdir(given.workdir)).results.values(), key=lambda result: result.id)
    found = [{"kernel": result.id} | finding for result in results for finding in result.findings]
    for finding in random.Random(given.seed).sample(found, min(given.count, len(found))):
        print(json.dumps(finding))


if __name__ == "__main__":
    main()
