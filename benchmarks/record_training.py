"""Does `fk.record` round one training step write harnesses that run unedited?

python -m benchmarks.record_training [--liger DIR] [--cases N] [--device cpu] [--keep FOLDER]

The model is a transformer of two layers on Liger-Kernel's functions: RMS norm, rotary embedding,
SwiGLU and cross entropy. Two of them get a reference. `fuzzkern run` then runs what was written.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from fuzzkern.backends.devices import prepare

BATCH, TOKENS, HEADS, KV_HEADS, HEAD, HIDDEN, VOCABULARY, LAYERS = 2, 5, 4, 2, 8, 48, 50, 2
WIDTH = HEADS * HEAD


def training_step(device):
    import liger_kernel.transformers.functional as liger
    import torch
    import torch.nn.functional as F

    parameters = []

    def parameter(*shape):
        values = torch.randn(shape) / shape[0] ** 0.5 if shape[1:] else torch.ones(shape)
        parameters.append(values.to(device).requires_grad_())
        return parameters[-1]

    def heads(x, count):
        return (x @ parameter(WIDTH, count * HEAD)).unflatten(-1, (count, HEAD)).transpose(1, 2)

    torch.manual_seed(0)
    tokens = torch.randint(VOCABULARY, (BATCH, TOKENS), device=device)
    labels = F.pad(tokens[:, 1:], (0, 1), value=-100).flatten()
    angles = torch.outer(torch.arange(TOKENS), 100 ** -torch.linspace(0, 1, HEAD // 2))
    angles = angles.repeat(1, 1, 2).to(device)
    x = parameter(VOCABULARY, WIDTH)[tokens]
    for _ in range(LAYERS):
        h = liger.liger_rms_norm(x, parameter(WIDTH), 1e-6)
        q, k = liger.liger_rope(heads(h, HEADS), heads(h, KV_HEADS), angles.cos(), angles.sin())
        h = F.scaled_dot_product_attention(
            q, k, heads(h, KV_HEADS), is_causal=True, enable_gqa=True
        )
        x = x + h.transpose(1, 2).flatten(2) @ parameter(WIDTH, WIDTH)
        h = liger.liger_rms_norm(x, parameter(WIDTH), 1e-6)
        h = liger.liger_swiglu(h @ parameter(WIDTH, HIDDEN), h @ parameter(WIDTH, HIDDEN))
        x = x + h @ parameter(HIDDEN, WIDTH)
    liger.liger_cross_entropy(x.flatten(0, 1) @ parameter(WIDTH, VOCABULARY), labels).backward()
    with torch.no_grad():
        for each in parameters:
            each -= 0.1 * each.grad


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--liger", type=Path, help="a checkout, if it is not installed")
    parser.add_argument("--cases", default="30", help="for each target")
    parser.add_argument("--timeout", default="10")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--keep", type=Path, help="write here, and not in a temporary folder")
    options = parser.parse_args()
    sys.path += [str(options.liger / "src")] if options.liger else []
    device = prepare(options.device)
    import liger_kernel.transformers.functional as liger
    import torch.nn.functional as F

    from fuzzkern.api import record

    references = {
        liger.liger_rms_norm: lambda x, w, eps: F.rms_norm(x, w.shape, w, eps),
        liger.liger_swiglu: lambda a, b: F.silu(a) * b,
    }
    functions = [*references, liger.liger_rope, liger.liger_cross_entropy]
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.keep or Path(temporary)
        with record(functions, write=folder / "harness.py", reference=references) as harness:
            training_step(device)
        command = [sys.executable, "-m", "fuzzkern", "run", "--target", harness, "--seed", "1"]
        command += ["--cases", options.cases, "--timeout", options.timeout]
        command += ["--device", options.device, "--workdir", folder / "workdir"]
        code = subprocess.run(command).returncode
    print(f"\nfuzzkern run exits with {code}")
    sys.exit(code not in (0, 1))  # With 1 the harnesses ran, and something was found.


if __name__ == "__main__":
    main()
