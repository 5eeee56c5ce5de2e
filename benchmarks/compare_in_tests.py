"""Does `fk.compare` work in libraries' own tests, in place of their comparison?

python -m benchmarks.compare_in_tests --liger DIR --fla DIR [NAME ...]

Each test is loaded from a checkout and run with its smallest parameters, in Triton's interpreter.
Its two calls, and all that follows them, become one `fk.compare` with the same arguments. It works
if that passes, having judged other cases inside the contract.
The tests need transformers and einops.
"""

import argparse
import ast
import contextlib
import importlib.util
import inspect
import io
import math
import os
import sys
import time
import warnings
from pathlib import Path

LIGER, FLA = "liger test/transformers", "fla tests"
TESTS = (
    # Library and folder, file, test, and the variables for the reference's and kernel's output.
    (LIGER, "softmax", "liger_softmax", "ref_out", "liger_out"),
    (LIGER, "dyt", "liger_dyt_correctness", "torch_output", "liger_output"),
    (LIGER, "group_norm", "liger_group_norm", "torch_output", "liger_output"),
    (LIGER, "layer_norm", "liger_layer_norm", "torch_output", "liger_output"),
    (LIGER, "relu_squared", "liger_relu_squared_correctness", "torch_output", "liger_output"),
    (LIGER, "rms_norm", "correctness", "ref_o", "triton_o"),
    (LIGER, "rms_norm", "correctness_functional", "y1", "y2"),
    (LIGER, "fused_add_rms_norm", "correctness", "ref_h", "triton_h"),
    (LIGER, "poly_norm", "correctness", "ref_output", "triton_output"),
    (LIGER, "sparsemax", "liger_sparsemax_correctness", "out_t", "out_l"),
    (LIGER, "swiglu", "correctness_functional", "y1", "y2"),
    (LIGER, "attn_res", "correctness", "ref", "out"),
    (LIGER, "modulated_rms_norm", "correctness", "ref_out", "triton_out"),
    (LIGER, "multi_token_attention", "multi_token_attention_correctness", "out2", "out1"),
    (FLA, "modules/activation", "sigmoid", "y_ref", "y_tri"),
    (FLA, "modules/activation", "swiglu", "y_ref", "y_tri"),
    (FLA, "modules/l2norm", "l2norm", "ref", "tri"),
    (FLA, "ops/simple_gla", "fused_recurrent", "ref", "tri"),
    (FLA, "ops/gla", "fused_recurrent", "ref", "tri"),
    (FLA, "ops/hgrn", "fused_recurrent", "ref", "tri"),
)


def loaded(path):
    spec = importlib.util.spec_from_file_location(f"loaded_{path.stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def smallest_parameters(test):
    """Of each `parametrize`, the first of the rows whose integers have the least product."""
    chosen = {}
    for mark in (mark for mark in test.pytestmark if mark.name == "parametrize"):
        names, rows = mark.args
        names = names.replace(",", " ").split() if isinstance(names, str) else names
        rows = [getattr(row, "values", row if len(names) > 1 else [row]) for row in rows]
        row = min(rows, key=lambda row: math.prod(abs(n) for n in row if type(n) is int))
        chosen |= dict(zip(names, row, strict=True))
    return dict.fromkeys(inspect.signature(test).parameters) | chosen


def names_in(node, context):
    return {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, context)}


def substituted(function, expected, actual):
    """Rewrites the function if it assigns both outputs. Returns whether it does."""
    assigned = [
        [s for s in function.body if name in names_in(s, ast.Store)] for name in (expected, actual)
    ]
    if not all(assigned):
        return False
    first, second = (statements[0] for statements in assigned)
    wanted, call = first.value, second.value
    call = call.body if isinstance(call, ast.IfExp) else call
    arguments = ", ".join(map(ast.unparse, [*call.args, *call.keywords]))
    count = len(call.args + call.keywords)
    is_alike = isinstance(wanted, ast.Call) and len(wanted.args + wanted.keywords) == count
    if is_alike:
        reference = ast.unparse(wanted.func)
    elif isinstance(wanted, ast.Call) and not names_in(wanted, ast.Load) & names_in(
        call, ast.Load
    ) - {"dim"}:
        reference = ast.unparse(wanted)  # It was called on copies of the inputs.
        reference = f"lambda {', '.join(map(ast.unparse, wanted.args))}, *rest: {reference}"
    else:
        names = [arg.id for arg in call.args if isinstance(arg, ast.Name)]
        reference = f"lambda {', '.join(names)}, *rest: {ast.unparse(wanted)}"
    kept, gone = [], names_in(first, ast.Store) | names_in(second, ast.Store)
    for statement in function.body[: max(map(function.body.index, (first, second)))]:
        needs_gradients = ".grad" in ast.unparse(statement)
        if statement in (first, second) or names_in(statement, ast.Load) & gone or needs_gradients:
            gone |= names_in(statement, ast.Store)
        else:
            kept.append(statement)
    line = f"compare({ast.unparse(call.func)}, {reference}, {arguments})"
    function.body, function.decorator_list = [*kept, *ast.parse(line).body], []
    return True


def run(path, name, expected, actual, options):
    from fuzzkern.api import compare

    module, results = loaded(path), []
    module.device = "cpu"  # flash-linear-attention says "cuda" where there is none.
    parameters = smallest_parameters(getattr(module, name))
    functions = {f.name: f for f in ast.parse(path.read_text()).body if hasattr(f, "name")}
    helpers = sorted(names_in(functions[name], ast.Load) & functions.keys())
    changed = next(
        f for f in map(functions.get, (name, *helpers)) if substituted(f, expected, actual)
    )
    exec(compile(ast.Module([changed], []), str(path), "exec"), vars(module))
    settings = {"cases": options.cases, "seed": options.seed, "timeout": 300}
    module.compare = lambda *a, **k: results.append(compare(*a, **k, fuzzkern=settings))
    try:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            getattr(module, name)(**parameters)
    except AssertionError as error:
        if not hasattr(error, "comparison"):
            raise
        results.append(error.comparison)
    return results[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="such as rms_norm:correctness")
    parser.add_argument("--liger", type=Path, required=True)
    parser.add_argument("--fla", type=Path, required=True)
    parser.add_argument("--cases", type=int, default=8)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    os.environ["TRITON_INTERPRET"] = "1"
    sys.path[:0] = map(str, (options.liger, options.liger / "src", options.fla))
    tests = [row for row in TESTS if not options.names or ":".join(row[1:3]) in options.names]
    print("| test | result | judged inside | failures outside | seconds |\n" + "| --- " * 5 + "|")
    good = 0
    for place, file, name, *outputs in tests:
        library, folder = place.split()
        path, started = getattr(options, library) / folder / file, time.monotonic()
        try:
            found = run(path.with_name(f"test_{path.name}.py"), f"test_{name}", *outputs, options)
        except Exception as error:
            print(f"| {library} {file}:{name} | **{type(error).__name__}: {error}** | | | |")
            continue
        works = found.passed and found.counts["inside"] > 0
        good += works
        broken = ", ".join(f"{f.gate}:{f.kind} ({f.severity})" for f in found.failing)
        result = "passes" if works else f"**{broken or found.untested or 'only the example'}**"
        cells = (
            result,
            found.counts["inside"],
            len(found.outside),
            round(time.monotonic() - started),
        )
        print(f"| {library} {file}:{name} | {' | '.join(map(str, cells))} |", flush=True)
        if options.verbose:
            print(found, flush=True)
    print(f"\n{good} of {len(tests)} work")
    sys.exit(good < 0.9 * len(tests))


if __name__ == "__main__":
    main()
