"""Write a Llama as a graph: grouped-query attention, rotary embedding and a SwiGLU MLP.

python examples/llama.py --size 8b --pins megatron > llama.json
"""

import argparse
import json

SIZES = {
    "tiny": {"layers": 2, "hidden": 32, "heads": 8, "kv_heads": 4, "ffn": 48, "vocab": 64},
    "8b": {"layers": 32, "hidden": 4096, "heads": 32, "kv_heads": 8, "ffn": 14336, "vocab": 128256},
    "70b": {"layers": 80, "hidden": 8192, "heads": 64, "kv_heads": 8, "ffn": 28672, "vocab": 128256},
}
BOTH = ["dp", "tp"]
PINS = {
    "none": {},
    "megatron": {
        "tokens": ["dp", -1],
        "embed": ["tp", -1],
        "column": [-1, "tp"],
        "row": ["tp", -1],
        "norm": [-1],
    },
    "fsdp": {**{kind: [BOTH, -1] for kind in ("tokens", "embed", "column", "row")}, "norm": [BOTH]},
}


def llama(size="8b", pins="none", *, batch=8, sequence=2048, loss=False, **sizes):
    """The graph ends in the logits or, with `loss`, in their mean cross entropy."""
    layers, hidden, heads, kv_heads, ffn, vocab = (SIZES[size] | sizes).values()
    head_dim, tensors, ops = hidden // heads, [], []

    def source(name, shape, kind, dtype="bfloat16", role="parameter"):
        pin = {"dims_mapping": PINS[pins][kind]} if PINS[pins] else {}
        tensors.append({"name": name, "shape": shape, "dtype": dtype, "role": role, **pin})
        return name

    def op(name, op_type, *inputs, **attrs):
        ops.append({"name": name, "type": op_type, "inputs": list(inputs), "outputs": [name], "attrs": attrs})
        return name

    def linear(name, x, shape, kind):
        return op(name, "matmul", x, source(f"{name}.weight", shape, kind))

    def norm(name, x):
        return op(name, "rms_norm", x, source(f"{name}.weight", [hidden], "norm"))

    def project(name, x, count):
        flat = linear(f"{name}_proj", x, [hidden, count * head_dim], "column")
        return op(f"{name}_heads", "reshape", flat, shape=[0, 0, count, head_dim])

    def layer(at, x):
        normed = norm(f"{at}.attn_norm", x)
        q, k, v = (project(f"{at}.{n}", normed, c) for n, c in zip("qkv", (heads, kv_heads, kv_heads), strict=True))
        q, k = (op(f"{each}_rotated", "fused_rotary_position_embedding", each) for each in (q, k))
        mixed = op(f"{at}.attention", "flash_attention", q, k, v, causal=True)
        merged = op(f"{at}.merged", "reshape", mixed, shape=[0, 0, hidden])
        x = op(f"{at}.attended", "add", x, linear(f"{at}.o_proj", merged, [hidden, hidden], "row"))
        normed = norm(f"{at}.mlp_norm", x)
        gate, up = (linear(f"{at}.{name}_proj", normed, [hidden, ffn], "column") for name in ("gate", "up"))
        gated = op(f"{at}.gated", "swiglu", gate, up)
        return op(f"{at}.out", "add", x, linear(f"{at}.down_proj", gated, [ffn, hidden], "row"))

    tokens = source("input_ids", ["batch", "sequence"], "tokens", "int64", "input")
    x = op("embed", "embedding", tokens, source("embed.weight", [vocab, hidden], "embed"))
    for index in range(layers):
        x = layer(f"layers.{index}", x)
    output = linear("logits", norm("norm", x), [hidden, vocab], "column")
    if loss:
        labels = source("labels", ["batch", "sequence"], "tokens", "int64", "input")
        inputs = [op("widened", "cast", output, dtype="float32"), labels]
        ops.append(
            {
                "name": "losses",
                "type": "cross_entropy_with_softmax",
                "inputs": inputs,
                "outputs": ["softmax", "losses"],
            }
        )
        output = op("loss", "mean", "losses")
    return {
        "mesh": {"shape": [2, 4], "dim_names": BOTH},
        "dims": {"batch": batch, "sequence": sequence},
        "tensors": tensors,
        "ops": ops,
        "outputs": [output],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", choices=SIZES, default="8b")
    parser.add_argument("--pins", choices=PINS, default="none")
    parser.add_argument("--loss", action="store_true", help="end in the loss, for --train")
    print(json.dumps(llama(**vars(parser.parse_args()))))
