import json
from functools import partial

import numpy as np
import pytest
import torch
import transformers

import planner
from planner.exporters import export
from tests.planner.backends.ranks import run_each
from tests.planner.exporters import users
from tests.tiny_models import FAMILIES

LAYER = "model.layers.*."
MEGATRON = [
    "*.[qkv]_proj.weight=tp,_",
    "*.gate_proj.weight=tp,_",
    "*.up_proj.weight=tp,_",
    "*.o_proj.weight=_,tp",
    "*.down_proj.weight=_,tp",
    "*.embed_tokens.weight=tp,_",
    "lm_head.weight=tp,_",
]
UNPAIRED = [
    "*norm.weight=_",
    "*.*.weight=_,...",
    "lm_head.weight=_,_",
    "*.q_proj.weight=_,tp",
    "*.down_proj.weight=tp,_",
]
CONFIG = FAMILIES["qwen3"][2] | {"model_type": "qwen3", "tie_word_embeddings": True}


@pytest.fixture(scope="module")
def graph():
    return planner.load(CONFIG)


def exported(graph, pins, mesh="tp=2"):
    plan = planner.propagate(graph, mesh=mesh, pin=pins, dim={"batch": 2, "sequence": 6})
    text, warnings = export(plan, "hf-tp-plan")
    return plan, json.loads(text), [warning.message for warning in warnings]


def test_megatron_pins_become_the_usual_styles(graph):
    _, styles, _ = exported(graph, MEGATRON)
    expected = {
        "model.embed_tokens": "embedding_rowwise",
        **{f"{LAYER}self_attn.{name}_proj": "colwise" for name in "qkv"},
        **{f"{LAYER}self_attn.{name}_norm": "replicated_with_grad_allreduce" for name in "qk"},
        **{f"{LAYER}mlp.{name}_proj": "colwise" for name in ("gate", "up")},
        **{LAYER + name: "rowwise" for name in ("self_attn.o_proj", "mlp.down_proj")},
        "lm_head": "colwise_gather_output",
    }
    assert {name: style for name, style in styles.items() if style != "replicate"} == expected


def test_transformers_loads_it_splits_as_planned_and_gives_the_same_results(graph, tmp_path):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**CONFIG))
    model.save_pretrained(tmp_path)
    logits = model(ids := torch.randint(3, 128, (2, 6))).logits
    logits.square().mean().backward()
    cases = [exported(graph, pins) for pins in (MEGATRON, UNPAIRED)]
    run = partial(users.transformers_results, type(model), tmp_path)  # pickled, the class is imported before the fork
    results = run_each([partial(run, styles, ids) for _, styles, _ in cases], 2)
    for (plan, _, _), ranks in zip(cases, results, strict=True):
        parameters = [tensor for tensor in plan["tensors"] if tensor.get("role") == "parameter"]
        planned = {each["name"]: each["dims_mapping"].index(0) for each in parameters if 0 in each["dims_mapping"]}
        for found, gradients, split in ranks:
            assert split == planned
            np.testing.assert_allclose(found, logits.detach(), atol=1e-5)
            for name, parameter in model.named_parameters():
                np.testing.assert_allclose(gradients[name], parameter.grad, rtol=1e-3, atol=1e-7, err_msg=name)


def test_what_no_style_says_is_warned_of_by_name(graph):
    pins = [*MEGATRON, "model.norm.weight=tp", "*.up_proj.weight=tp,dp"]
    _, styles, warnings = exported(graph, pins, "dp=2,tp=2")
    assert styles["model.norm"] == "replicate"
    assert any(text.startswith("No style") and "'model.norm.weight'" in text for text in warnings)
    assert any("other splits" in text and f"'{LAYER}mlp.up_proj.weight'" in text for text in warnings)


@pytest.mark.parametrize(
    ("pins", "message"),
    [
        ([*MEGATRON, "*.1.mlp.up_proj.weight=_,tp"], r"one style for all of 'model.layers.\*.mlp"),
        (["input_ids=tp,_"], "splits no nn.Linear"),
    ],
)
def test_a_plan_with_no_tp_plan_is_refused(graph, pins, message):
    with pytest.raises(planner.PlannerError, match=message):
        exported(graph, pins)
