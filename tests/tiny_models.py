"""Tiny transformers models with random weights, built from their configs and exported. Nothing is downloaded.

model, inputs = build("llama")      # model(*inputs) gives one tensor
program = exported("llama")         # cached; its inputs are inputs_0, inputs_1...
path = saved("llama", tmp_path)
"""

from functools import cache

import torch
import transformers as tf

BATCH, SEQUENCE, VOCABULARY = 4, 16, 128
BASE = {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TEXT = BASE | TOKENS | {"max_position_embeddings": 64}
GROUPED = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
EXPERTS = GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2}
PATCHES = BASE | {"image_size": 32, "patch_size": 8}
CAUSAL, MASKED, SEQ2SEQ = "AutoModelForCausalLM", "AutoModelForMaskedLM", "AutoModelForSeq2SeqLM"
IMAGE = "AutoModelForImageClassification"
IDS, PADDED, PIXELS = ["input_ids"], ["input_ids", "attention_mask"], ["pixel_values"]

# model_type: (auto class, inputs, config)
FAMILIES = {
    "llama": (CAUSAL, IDS, GROUPED),
    "mistral": (CAUSAL, IDS, GROUPED | {"sliding_window": 6}),
    "qwen2": (CAUSAL, IDS, GROUPED),
    "qwen3": (CAUSAL, IDS, GROUPED),
    "gemma2": (CAUSAL, IDS, GROUPED | {"sliding_window": 6}),
    "phi": (CAUSAL, IDS, TEXT),
    "phi3": (CAUSAL, IDS, GROUPED),
    "gpt2": (CAUSAL, IDS, TOKENS | {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64}),
    "gpt_neox": (CAUSAL, IDS, TEXT),
    "opt": (CAUSAL, PADDED, TEXT | {"ffn_dim": 96, "word_embed_proj_dim": 32}),
    "falcon": (CAUSAL, IDS, TEXT),
    "bloom": (CAUSAL, PADDED, TOKENS | {"hidden_size": 32, "n_layer": 2, "n_head": 4}),
    "mixtral": (CAUSAL, IDS, EXPERTS | {"experts_implementation": "batched_mm"}),
    "bert": (MASKED, PADDED, TEXT),
    "roberta": (MASKED, PADDED, TEXT),
    "deberta-v2": (
        MASKED,
        PADDED,
        TEXT | {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"]},
    ),
    "t5": (
        SEQ2SEQ,
        ["input_ids", "decoder_input_ids"],
        TOKENS | {"d_model": 32, "d_kv": 8, "d_ff": 96, "num_layers": 2, "num_heads": 4},
    ),
    "whisper": (
        "AutoModelForSpeechSeq2Seq",
        ["input_features", "decoder_input_ids"],
        TOKENS
        | {
            f"{side}_{key}": size
            for side in ("encoder", "decoder")
            for key, size in {"layers": 1, "attention_heads": 4, "ffn_dim": 96}.items()
        }
        | {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 12, "decoder_start_token_id": 1},
    ),
    "clip": (
        "AutoModel",
        ["input_ids", "pixel_values"],
        {"text_config": TEXT, "vision_config": PATCHES, "projection_dim": 16},
    ),
    "vit": (IMAGE, PIXELS, PATCHES),
    "swin": (
        IMAGE,
        PIXELS,
        {
            "image_size": 32,
            "patch_size": 4,
            "embed_dim": 8,
            "depths": [2, 1],
            "num_heads": [2, 4],
            "window_size": 4,
        },
    ),
    "convnext": (IMAGE, PIXELS, {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}),
    "mobilenet_v2": (IMAGE, PIXELS, {"image_size": 32, "depth_multiplier": 0.1, "finegrained_output": False}),
    "resnet": (IMAGE, PIXELS, {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}),
}


class FirstOutput(torch.nn.Module):
    """Takes positional inputs and gives a plain tensor, so that loading it needs no transformers."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def example(name):
    if name == "pixel_values":
        return torch.randn(BATCH, 3, 32, 32)
    if name == "input_features":
        return torch.randn(BATCH, 8, 24)
    if name == "attention_mask":
        return (torch.arange(SEQUENCE) < torch.tensor([[16], [8], [16], [13]])).long()
    return torch.randint(3, VOCABULARY, (BATCH, SEQUENCE))


def build(family, *, train=False, **overrides):
    """The model and its inputs. Its parameters are named `model.` and their Hugging Face names."""
    auto, names, sizes = FAMILIES[family]
    torch.manual_seed(0)
    config = tf.AutoConfig.for_model(family, **sizes | {"use_cache": False} | overrides)
    model = FirstOutput(getattr(tf, auto).from_config(config), names).train(train)
    with torch.no_grad():  # biases of 0 and scales of 1 would hide one that is applied twice
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    return model, tuple(map(example, names))


def export(model, inputs, *, dynamic=False):
    """The inputs are named `inputs_0`, `inputs_1`... With `dynamic`, batch and sequence stay symbolic."""
    sizes = [dict.fromkeys(range(2 if x.ndim == 2 else 1), torch.export.Dim.DYNAMIC) for x in inputs]
    return torch.export.export(model, inputs, dynamic_shapes=(tuple(sizes),) if dynamic else None)


@cache
def exported(family, *, dynamic=False, train=False):
    return export(*build(family, train=train), dynamic=dynamic)


def saved(family, folder, **options):
    path = folder / f"{family}.pt2"
    torch.export.save(exported(family, **options), path)
    return path
