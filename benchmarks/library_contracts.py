"""What to load from each library's checkout, and which inputs each reference takes.

Each function yields (name, reference, the other arguments of `fk.target`). A value is unbounded,
NaN and Inf included, unless the operator's definition bounds it. `NARROW` marks a reference that
does arithmetic in the working dtype, which its own run then rounds at every step.
"""

from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F

import fuzzkern as fk
from benchmarks.definitions import load

NARROW = {"precision": "dtype"}
FLOAT8 = torch.float8_e4m3fn
ROWS = {"M": (1, 16), "N": (1, 512)}
TOKENS = {"B": (1, 2), "T": (1, 12), "H": (1, 3), "K": (1, 16), "V": (1, 16)}
HEADS = {"T": (1, 24), "H": (1, 3), "K": (1, 32)}
LOG_DECAY = {"range": (-20, 0)}
UNIT_KEYS = {"finite": True, "transform": partial(F.normalize, dim=-1)}


def contract(dims, grad=True, **inputs):
    """A string is a tensor's shape. With `grad`, every floating tensor is differentiated."""
    inputs = {n: fk.tensor(spec) if isinstance(spec, str) else spec for n, spec in inputs.items()}
    floats = [n for n, spec in inputs.items() if isinstance(spec, type(fk.tensor("")))]
    return {"dims": dims, "inputs": inputs, "grad": floats if grad else []}


def norm(module):
    """A normalisation module as a function of its input and weight."""
    return lambda x, w: torch.func.functional_call(module(len(w)), {"weight": w}, (x,))


def liger(root):
    def test(file, name, **given):
        return load(root / "test/transformers" / f"test_{file}.py", name, **given)

    rows = contract(ROWS, x="M N", w="N")
    yield "LlamaRMSNorm", norm(test("rms_norm", "LlamaRMSNorm")), rows
    yield "GemmaRMSNorm", norm(test("rms_norm", "GemmaRMSNorm")), rows
    yield "BaseRMSNorm", norm(test("rms_norm", "BaseRMSNorm")), rows | NARROW

    add_norm = test("fused_add_rms_norm", "LlamaAddRMSNorm")
    yield (
        "LlamaAddRMSNorm",
        lambda x, r, w: torch.func.functional_call(add_norm(len(w)), {"weight": w}, (x, r)),
        contract(ROWS, x="M N", r="M N", w="N") | NARROW,
    )

    loss = test("cross_entropy", "CrossEntropyWithZLoss")
    labels = fk.indices("M", below="N", also=[-100])
    options = {"reduction": fk.choice("mean", "sum", "none"), "z": fk.choice(1e-4, 0.0)}
    yield (
        "CrossEntropyWithZLoss",
        lambda x, y, reduction, z: loss(lse_square_scale=z, reduction=reduction)(x, y),
        contract(ROWS, x="M N", y=labels, **options),
    )

    head = test("fused_linear_cross_entropy", "TorchLMHeadCE", CrossEntropyWithZLoss=loss)

    def linear_loss(x, w, y, reduction, z, softcap):
        module = head(
            *w.shape[::-1], x.dtype, lse_square_scale=z, reduction=reduction, softcap=softcap
        )
        return torch.func.functional_call(module, {"lin.weight": w}, (x, y))

    options["softcap"] = fk.choice(None, 30.0)
    sizes = {"M": (1, 16), "N": (1, 128), "H": (1, 64)}
    yield (
        "TorchLMHeadCE",
        linear_loss,
        contract(sizes, x="M H", w="N H", y=labels, **options) | NARROW,
    )

    jsd = test("jsd", "JSD", device="cpu")
    logs = fk.tensor("M N", range=(-30, 30), contiguous=True, transform=lambda x: x.log_softmax(-1))
    yield "JSD", lambda q, p, y: jsd()(q, p, y), contract(ROWS, q=logs, p=logs, y=labels)

    tvd = test("tvd", "TorchTVDLoss")
    shares = fk.tensor("M N", range=(0, 1))
    yield "TorchTVDLoss", lambda p, q: tvd()(p, q), contract(ROWS, p=shares, q=shares) | NARROW

    yield (
        "torch_dyt_with_beta",
        test("dyt", "torch_dyt_with_beta"),
        contract(ROWS, x="M N", alpha="1", gamma="N", beta="N") | NARROW,
    )
    yield (
        "_torch_silu_mul_ref",
        partial(test("swiglu", "_torch_silu_mul_ref"), gate_multiplier=0.7, down_multiplier=1.3),
        contract(ROWS, a="M N", b="M N") | NARROW,
    )
    yield (
        "pytorch_attn_res",
        test("attn_res", "pytorch_attn_res"),
        contract(HEADS, V="H 1 T K", w_query="K", w_norm="K"),
    )
    yield (
        "mhc_sinkhorn_ref",
        partial(test("mhc", "mhc_sinkhorn_ref"), tmax=4, eps=1e-6),
        contract({"M": (1, 16), "N": (1, 8)}, logits="M N N") | NARROW,
    )


def fla(root):
    def naive(operator, name):
        return load(root / "fla/ops" / operator / "naive.py", name)

    def with_state(operator, name):
        return partial(naive(operator, name), output_final_state=True)

    qkv = {"q": "B T H K", "k": "B T H K", "v": "B T H V"}
    state = {"initial_state": fk.tensor("B H K V", "float32", optional=True)}
    per_key, per_head = (fk.tensor(shape, **LOG_DECAY) for shape in ("B T H K", "B T H"))
    delta = qkv | {"k": fk.tensor("B T H K", **UNIT_KEYS), "beta": fk.tensor("B T H", range=(0, 1))}
    for operator, inputs in (
        ("gla", qkv | {"gk": per_key}),
        ("simple_gla", qkv | {"g": per_head}),
        ("gated_delta_rule", delta | {"g": per_head}),
        ("kda", delta | {"g": per_key}),
    ):
        name = f"naive_recurrent_{operator}"
        yield name, with_state(operator, name), contract(TOKENS, **inputs, **state)
    yield (
        "naive_recurrent_hgrn",
        with_state("hgrn", "naive_recurrent_hgrn"),
        contract(HEADS, x="H T K", g=fk.tensor("H T K", **LOG_DECAY)),
    )
    yield (
        "naive_retention",
        naive("retention", "naive_retention"),
        contract(HEADS, q="1 H T K", k="1 H T K", v="1 H T K"),
    )
    yield (
        "naive_forgetting_attn",
        naive("forgetting_attn", "naive_forgetting_attn"),
        contract(TOKENS, **qkv, g=per_head),
    )
    yield (
        "causal_conv1d_ref_torch",
        partial(
            load(root / "tests/modules/test_conv.py", "causal_conv1d_ref_torch"), activation="silu"
        ),
        contract(HEADS | {"W": (2, 4)}, x="H K T", weight="K W", bias="K") | NARROW,
    )
    yield (
        "gdn_gate_fwd_ref",
        load(root / "tests/ops/test_gdn_kernels.py", "gdn_gate_fwd_ref"),
        contract(ROWS, g="M N", A_log=fk.tensor("N", range=(-10, 10)), dt_bias="N"),
    )


def vllm(root):
    def test(file, name):
        platform = {"FP8_DTYPE": FLOAT8, "DEVICE": "cpu", "is_deep_gemm_e8m0_used": lambda: False}
        platform["get_fp8_min_max"] = lambda: (-448.0, 448.0)
        return load(root / "tests/kernels" / file, name, **platform)

    rows = contract(ROWS, grad=False, x="M N")
    per_token = test("quant_utils.py", "ref_dynamic_per_token_quant")
    yield "ref_dynamic_per_token_quant, fp8", lambda x: per_token(x, FLOAT8), rows
    name = "ref_dynamic_per_tensor_fp8_quant"
    yield name, test("quant_utils.py", name), rows
    groups = contract(
        {"M": (1, 16), "G": (1, 8)}, grad=False, x=fk.tensor("M 32*G", contiguous=True)
    )
    for name in ("native_per_token_group_quant_fp8", "native_per_token_group_quant_int8"):
        yield name, partial(test("quant_utils.py", name), group_size=32), groups

    def scales(shape):
        return fk.tensor(shape, "float32", range=(1e-6, 1e3))

    sizes = {"M": (1, 16), "N": (1, 4), "K": (1, 4)}
    a, b = (fk.tensor(shape, FLOAT8, contiguous=True) for shape in ("M 16*K", "16*N 16*K"))
    product = test("quant_utils.py", "native_w8a8_block_matmul")
    yield (
        "native_w8a8_block_matmul",
        partial(product, block_size=[16, 16], output_dtype=torch.bfloat16),
        contract(sizes, grad=False, A=a, B=b, As=scales("M K"), Bs=scales("N K")),
    )
    b = fk.tensor("16*K N", FLOAT8)
    product = test("quantization/test_triton_scaled_mm.py", "torch_scaled_mm")
    yield (
        "torch_scaled_mm",
        lambda a, b, sa, sb, bias: product(a, b, sa, sb, bias.dtype, bias),
        contract(sizes, grad=False, a=a, b=b, sa=scales("M 1"), sb=scales("N 1"), bias="N"),
    )
    weights, zeros = (fk.tensor(shape, "int32", contiguous=True) for shape in ("16*K N", "K N"))
    yield (
        "awq_dequantize_torch",
        partial(test("quantization/test_awq_triton.py", "awq_dequantize_torch"), group_size=16),
        contract(sizes, grad=False, qweight=weights, scales="K 8*N", qzeros=zeros),
    )
    yield (
        "ref_masked_attention",
        partial(test("attention/test_attention.py", "ref_masked_attention"), scale=0.125),
        contract(HEADS, grad=False, query="T H K", key="T H K", value="T H K") | NARROW,
    )
    paged = test("attention/test_flash_attn.py", "ref_paged_attn")
    tables = fk.indices("1 6", below="8", dtype="int32")
    cache = fk.tensor("8 4 H K", contiguous=True)
    yield (
        "ref_paged_attn",
        lambda q, k, v, table: paged(q.clone(), k, v, [len(q)], [24], table, 0.125),
        contract(HEADS, grad=False, q="T H K", k=cache, v=cache, table=tables) | NARROW,
    )
    topk = test("moe/test_fused_topk.py", "torch_topk")
    yield (
        "torch_topk",
        lambda x: topk(x, 2, True),
        contract({"M": (1, 16), "N": (2, 64)}, grad=False, x="M N"),
    )
    update = test("mamba/utils.py", "selective_state_update_ref")
    inputs = {"state": "H K T", "x": "H K", "dt": "H K", "B": "H T", "C": "H T", "D": "K"}
    yield (
        "selective_state_update_ref",
        partial(update, dt_softplus=True),
        contract(HEADS, grad=False, A=fk.tensor("K T", "float32", **LOG_DECAY), **inputs)
        | NARROW
        | {"inplace": ["state"]},
    )


def transformers(root):
    def modeling(model, name):
        def unchanged(*_, **__):
            return lambda definition: definition

        hub = dict.fromkeys(("use_kernel_forward_from_hub", "use_kernel_func_from_hub"), unchanged)
        return load(root / "src/transformers/models" / model / f"modeling_{model}.py", name, **hub)

    rows = contract(ROWS, x="M N", w="N")
    for model, name in (
        ("llama", "LlamaRMSNorm"),
        ("gemma2", "Gemma2RMSNorm"),
        ("t5", "T5LayerNorm"),
        ("cohere", "CohereLayerNorm"),
    ):
        yield name, norm(modeling(model, name)), rows
    olmo = modeling("olmo", "OlmoLayerNorm")
    yield "OlmoLayerNorm", lambda x: olmo(x.shape[1])(x), contract(ROWS, x="M N")

    gated = modeling("mamba2", "Mamba2RMSNormGated")
    yield (
        "Mamba2RMSNormGated",
        lambda x, gate, w: torch.func.functional_call(
            gated(len(w), len(w)), {"weight": w}, (x, gate)
        ),
        contract(ROWS, x="M N", gate="M N", w="N"),
    )

    table = fk.tensor("1 T 2*K", range=(-1, 1))
    yield (
        "apply_rotary_pos_emb",
        modeling("llama", "apply_rotary_pos_emb"),
        contract(HEADS, q="1 H T 2*K", k="1 H T 2*K", cos=table, sin=table) | NARROW,
    )
    rotate = modeling("llama4", "apply_rotary_emb")
    angles = fk.tensor("1 T K", "float32", range=(-1e3, 1e3))

    def rotated(q, k, angles):
        """torch views only an aligned tensor as complex, so inputs and gradients are copied."""
        aligned = partial(torch.clone, memory_format=torch.contiguous_format)
        outputs = rotate(aligned(q), aligned(k), torch.polar(torch.ones_like(angles), angles))
        for output in outputs:
            if output.requires_grad:
                output.register_hook(
                    lambda gradient: gradient if gradient is None else aligned(gradient)
                )
        return outputs

    yield "apply_rotary_emb", rotated, contract(HEADS, q="1 T H 2*K", k="1 T H 2*K", angles=angles)

    def causal(attention, **options):
        def reference(q, k, v):
            length, layer = q.shape[2], SimpleNamespace(num_key_value_groups=2, training=False)
            mask = torch.full((length, length), torch.finfo(q.dtype).min, dtype=q.dtype).triu(1)
            return attention(layer, q, k, v, mask, scaling=0.125, **options)

        return reference

    heads = contract(HEADS, q="1 2*H T K", k="1 H T K", v="1 H T K") | NARROW
    name = "eager_attention_forward"
    yield f"{name}, Llama", causal(modeling("llama", name)), heads
    yield f"{name}, Gemma 2", causal(modeling("gemma2", name), softcap=50.0), heads


LIBRARIES = {function.__name__: function for function in (liger, fla, vllm, transformers)}
