"""A Hugging Face `config.json`: the model is traced on the meta device, with no weights or network."""

import copy
import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

from rich.console import Console
from rich.progress import Progress

from planner.importers.pt2.schema import Program
from planner.importers.pt2.translation import translate
from planner.importers.pt2.writer import to_json
from planner.model.documents import Document
from rules.errors import PlannerError, suggest
from rules.sizes import parse_size
from rules.tensor_type import TensorType, is_float, parse_dtype

MAX_COUNT = 1024
"""Of layers, or of anything else for which transformers would build one Python object after another."""
MAX_LABELS = 2**20
IGNORED_LABEL = -100
_COUNTS = re.compile(r"layers?$|blocks$|^depths?$|stages$|codebooks$")
_SIZES = re.compile(r"^(n|num|d)_|_(size|dim|heads|embeddings|window)$")
_RUN_SETTINGS = re.compile(
    r"_?(attn|experts)_implementation.*|auto_map|gradient_checkpointing"
    r"|output_(attentions|hidden_states|router_logits)|return_dict|torchscript|(torch_)?dtype"
)
"""Keys that choose kernels, code or outputs, which may have to be downloaded."""
_QUANTIZED = ("quantization_config", "compression_config")
_TASKS = ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM", "IMAGE_CLASSIFICATION")
"""For a config that names no architecture, the first of these that its model type has."""


def read_config(config: dict[str, Any], *, train: bool, dims: Mapping[str, int]) -> Document:
    """With `train`, dropout is on, and a causal language model ends in its loss.

    Sizes stay symbols, but for those of `dims` on which the graph itself depends.
    """
    if not (find_spec("torch") and find_spec("transformers")):
        message = "reading a config.json needs torch and transformers. Run: pip install 'spmd-planner[torch]'"
        raise PlannerError("missing_extra", message, "model")
    settings, dtype = _checked(config), _dtype(config)
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not sys.stderr.isatty()) as progress:
        task = progress.add_task("Loading transformers", total=None)
        with _offline_and_quiet(), _blamed_on_the_config():
            model, program, fixed = _traced(
                partial(_model, settings, dtype, train), dims, partial(progress.update, task)
            )
        document = translate(program)
    if fixed:  # the inputs keep their symbols, so that other sizes are an error and not the old graph
        shapes = {name: to_json(given.shape) for name, given in _inputs(model, {}).items()}
        tensors = [each | {"shape": shapes.get(each["name"], each["shape"])} for each in document["tensors"]]
        document |= {"dims": fixed, "tensors": tensors}
    return _with_loss(document) if train and _is_causal(model) else document


def _checked(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A copy with whole sizes and no run settings, refused if it is past a limit."""
    kept = {}
    for key, value in settings.items():
        if key in _QUANTIZED and value:
            cause = f"the config has a {key}, and quantized weights and kernels are not modelled."
            raise PlannerError("bad_config", f"{cause} Remove it to plan the model in its `dtype`.", key)
        if _SIZES.search(key) and isinstance(value, float) and value.is_integer():
            value = int(value)
        limit = MAX_LABELS if key == "num_labels" else MAX_COUNT if _COUNTS.search(key) else None
        least = 0 if _SIZES.match(key) else -MAX_COUNT  # other keys may count layers from the end
        for count in value if isinstance(value, list) else [value]:
            if limit and isinstance(count, int | float) and not least <= count <= limit:
                code = "too_large" if count > 0 else "bad_config"
                raise PlannerError(code, f"the config's {key} is {count}. Give 0 to {limit}.", key)
        if not _RUN_SETTINGS.fullmatch(key):
            kept[key] = _checked(value) if isinstance(value, dict) else copy.deepcopy(value)
    return kept


def _dtype(config: Mapping[str, Any]) -> str:
    key = "dtype" if config.get("dtype") else "torch_dtype"
    if not config.get(key):
        text = config.get("text_config")
        return _dtype(text) if isinstance(text, dict) else "float32"
    try:
        if not is_float(dtype := parse_dtype(str(config[key]))) or "float8" in dtype:
            raise PlannerError("bad_dtype", f"a model cannot be built in {dtype}. Give bfloat16, float16 or float32.")
    except PlannerError as error:
        raise error.at(f"the config's {key}", key) from None
    return dtype


@contextmanager
def _offline_and_quiet() -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable()
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            patch("huggingface_hub.constants.HF_HUB_OFFLINE", True),
        ):
            yield
    finally:
        logging.disable(level)


@contextmanager
def _blamed_on_the_config() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a model's code raises anything for sizes that it does not expect
        if isinstance(error, PlannerError) and error.where:
            raise
        cause = " ".join(str(error).split()).rstrip(".")
        message = f"the config's model cannot be traced: {type(error).__name__}: {cause:.300}."
        fix = "Correct the config, or save the model with torch.export and plan the .pt2 file."
        raise PlannerError("bad_config", f"{message} {fix}", "model") from None


def _model(settings: dict[str, Any], dtype: str, train: bool) -> Any:
    import torch
    from transformers import CONFIG_MAPPING

    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        hint = suggest(str(model_type), CONFIG_MAPPING.keys())
        fix = "Remote code is never run: upgrade transformers, or plan a .pt2 export of the model."
        message = f"transformers has no model_type {model_type!r:.80}.{hint} {fix}"
        raise PlannerError("bad_config", message, "model_type")
    config = CONFIG_MAPPING[model_type].from_dict(settings)
    config.get_text_config().use_cache = config.use_cache = False
    with torch.device("meta"):
        model = _architecture(config)._from_config(config, dtype=getattr(torch, dtype), **_kernels(config))
    for module in model.train(train).modules():
        if hasattr(module, "layerdrop"):  # a plan has to hold when no layer is skipped
            module.training = False
    return model


def _kernels(config: Any) -> dict[str, str]:
    """Experts as one product a token, which keeps the tokens of different devices apart."""
    has_experts = any("expert" in key for key in config.get_text_config().to_dict())
    return {"experts_implementation": "batched_mm"} if has_experts else {}


def _architecture(config: Any) -> Any:
    import transformers
    from transformers.models.auto import modeling_auto

    if config.architectures:
        name = config.architectures[0]
        found = getattr(transformers, name, None)
        if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
            message = f"transformers has no architecture {name!r:.80}. Correct it, or remove `architectures`."
            raise PlannerError("bad_config", message, "architectures")
        architecture: Any = found
        if architecture.config_class.model_type != config.model_type:
            message = f"{name} is not a {config.model_type!r} model. Correct `architectures` or `model_type`."
            raise PlannerError("bad_config", message, "architectures")
        return found
    tasks = ["CAUSAL_LM"] if getattr(config, "is_decoder", False) else _TASKS
    tables = [
        *(getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING") for task in tasks),
        modeling_auto.MODEL_MAPPING,
    ]
    found = next((table for table in tables if type(config) in table), tables[-1])[type(config)]
    return found[0] if isinstance(found, tuple) else found


def _is_causal(model: Any) -> bool:
    from transformers.models.auto import modeling_auto

    names = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    return type(model).__name__ in names and not model.config.is_encoder_decoder


def _inputs(model: Any, fixed: Mapping[str, int]) -> dict[str, TensorType]:
    config, main, dtype = model.config, model.main_input_name, str(model.dtype).removeprefix("torch.")
    batch, sequence = (parse_size(name, fixed) for name in ("batch", "sequence"))
    tokens = TensorType((batch, sequence), "int64")
    if main == "input_ids":
        inputs = {main: tokens}
    elif main == "pixel_values":
        size = getattr(config, "image_size", 224)
        sides = (size, size) if isinstance(size, int) else tuple(size)
        inputs = {main: TensorType((batch, config.num_channels, *sides), dtype)}
    elif main == "input_features":
        inputs = {main: TensorType((batch, config.num_mel_bins, 2 * config.max_source_positions), dtype)}
    else:
        raise PlannerError("bad_config", f"the config does not give the shape of its input {main!r}")
    return inputs | ({"decoder_input_ids": tokens} if config.is_encoder_decoder else {})


def _traced(
    build: Callable[[], Any], dims: Mapping[str, int], show: Callable[..., object]
) -> tuple[Any, Program, dict[str, int]]:
    """The model, its program, and the sizes that had to be numbers. Each try builds anew: models change themselves."""
    from planner.importers.pt2.recording import SizeMatters

    model, fixed = build(), {}
    if "sequence" in dims and getattr(model.config.get_text_config(), "sliding_window", None):
        fixed["sequence"] = dims["sequence"]  # inside the window, attention is causal and needs no mask
    while True:
        try:
            return model, _recorded(model, fixed, show), fixed
        except SizeMatters as error:
            if missing := sorted({*error.args} - dims.keys()):
                flags = " ".join(f"--dim {name}=N" for name in missing)
                message = f"the code of {type(model).__name__} depends on the {' and '.join(missing)} size."
                raise PlannerError("unknown_size", f"{message} Plan the config with {flags}.", "dim") from None
            model, fixed = build(), fixed | {name: dims[name] for name in sorted(error.args)}


def _recorded(model: Any, fixed: Mapping[str, int], show: Callable[..., object]) -> Program:
    import torch

    from planner.importers.pt2.recording import record

    def call(**inputs: Any) -> dict[str, Any]:
        outputs = {name: x for name, x in model(**inputs).items() if isinstance(x, torch.Tensor)}
        return {"logits": outputs["logits"]} if "logits" in outputs else outputs

    position = {path: i for i, (path, _) in enumerate(model.named_modules())}
    show(description=f"Tracing {type(model).__name__}", total=len(position))
    return record(model, _inputs(model, fixed), call, lambda path: show(completed=position[path]))


def _with_loss(document: Document) -> Document:
    """The model's own: each position but the last predicts the next token, in float32, and they average."""
    labels = {"axes": [1], "starts": [1], "ends": ["sequence+1"]}
    steps: list[tuple[str, list[str], list[str], dict[str, Any]]] = [
        ("cast", ["logits"], ["loss/logits"], {"dtype": "float32"}),
        ("pad", ["input_ids"], ["loss/padded"], {"paddings": [0, 0, 0, 1], "pad_value": IGNORED_LABEL}),
        ("slice", ["loss/padded"], ["labels"], labels),
        ("cross_entropy_with_softmax", ["loss/logits", "labels"], ["loss/softmax", "loss/tokens"], {}),
        ("sum", ["loss/tokens"], ["loss/sum"], {}),
        ("full", [], ["loss/count"], {"shape": [], "value": "batch*(sequence-1)"}),
        ("divide", ["loss/sum", "loss/count"], ["loss"], {}),
    ]
    ops = [dict(zip(("type", "inputs", "outputs", "attrs"), step, strict=True)) for step in steps]
    return document | {"ops": document["ops"] + ops, "outputs": ["loss"]}
