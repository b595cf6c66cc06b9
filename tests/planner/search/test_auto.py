import re

import pytest

import planner
from examples.llama import llama
from planner.search.meshes import mesh_shapes
from tests.helpers import ROOT, graph, held, op, run_cli, tensor, verified

GRAPH = llama(loss=True, batch=16, layers=8)


@pytest.mark.parametrize("memory", ["72GB", "20GB", "12GB"])
def test_the_plan_fits_beats_the_hand_layouts_and_is_near_its_bound(memory):
    plan = planner.auto(GRAPH, train=True, memory=memory)
    summary, layouts = plan["summary"], plan["search"]["layouts"]
    assert summary["memory"]["peak"] <= int(memory[:-2]) * 1e9
    assert len(layouts) == 4
    assert all(summary["step_time_us"] <= row["step_time_us"] for row in layouts if row["fits"])
    assert summary["step_time_us"] <= 1.02 * summary["lower_bound_us"]
    assert plan["warnings"] == []


def test_the_megatron_row_is_what_megatrons_pins_give():
    rows = {row["name"]: row for row in planner.auto(GRAPH, train=True)["search"]["layouts"]}
    by_hand = planner.propagate(llama(pins="megatron", loss=True, batch=16, layers=8), train=True)["summary"]
    assert (rows["Megatron"]["step_time_us"], rows["Megatron"]["peak"]) == (
        by_hand["step_time_us"],
        by_hand["memory"]["peak"],
    )


def test_pins_hold():
    plan = planner.auto(GRAPH, pin=["*.up_proj.weight=tp+dp,_", "embed=_,_,tp"])
    assert (held(plan)["layers.3.up_proj.weight"], held(plan)["embed"]) == ([[1, 0], -1], [-1, -1, 1])


def test_when_nothing_fits_it_names_a_budget_that_does_and_the_pins_to_blame():
    options = {"train": True, "recompute": "none", "pin": "embed.weight=_,_"}
    with pytest.raises(planner.PlannerError, match=r"optimizer.*'embed.weight'.*--recompute auto") as caught:
        planner.auto(GRAPH, memory="1GiB", **options)
    least = int(re.search(r"\((\d+) bytes\)", caught.value.message)[1])
    assert planner.auto(GRAPH, memory=least, **options)["summary"]["memory"]["peak"] <= least


def test_no_fit_exits_with_1():
    result = run_cli("auto", ROOT / "examples/mlp.json", "--memory", "1KiB")
    assert (result.returncode, result.stdout) == (1, "")
    assert "no plan fits 1 KiB" in result.stderr


def test_a_time_limit_gives_the_best_plan_so_far():
    plan = planner.auto(GRAPH, train=True, memory="12GB", time_limit=1e-6)
    assert plan["summary"]["memory"]["peak"] <= 12e9
    assert [warning["code"] for warning in plan["warnings"]] == ["time_limit"]


def test_devices_ranks_the_meshes():
    plan = planner.auto(llama(batch=2, layers=2), devices=4)
    times = [row["step_time_us"] for row in plan["search"]["meshes"]]
    assert times == sorted(times)
    assert len(times) == 2
    assert plan["summary"]["step_time_us"] <= times[0]


def test_the_meshes_suit_the_nodes():
    assert mesh_shapes(8, 8) == [(8,), (2, 4), (4, 2), (2, 2, 2)]
    assert mesh_shapes(64, 8) == [(64,), (8, 8), (16, 4), (32, 2), (8, 4, 2), (8, 2, 4), (4, 2, 8)]
    assert mesh_shapes(1, 8) == [(1,)]


@pytest.mark.parametrize("share", [0.5, 0.2])
def test_a_tiny_plan_under_a_budget_verifies_and_plans_to_itself(share):
    model = llama("tiny", loss=True, sequence=8)
    memory = int(share * planner.auto(model, train=True)["summary"]["memory"]["peak"])
    plan = verified(planner.auto(model, train=True, memory=memory))
    assert plan["summary"]["collectives"]
    assert planner.auto(plan, train=True, memory=memory) == plan


def test_overlap_never_makes_the_plan_slower():
    model = llama(loss=True, layers=2, sequence=128)
    plans = (
        planner.auto(model, mesh="4x8", train=True, cluster={"preset": "h100", "overlap": share}) for share in (0, 1)
    )
    plain, overlapped = (plan["summary"] for plan in plans)
    assert overlapped["step_time_us"] <= plain["step_time_us"]


def test_a_large_input_with_several_readers_can_be_split():
    model = graph([8], [tensor("x", [4, 8192, 2048])], [op("tanh", "x", "h"), op("add", "h x", "y")])
    assert planner.auto(model, memory="96MiB")["summary"]["memory"]["peak"] == 96 * 2**20


def test_training_with_an_output_that_other_ops_read():
    ops = [op("matmul", "x w", "encoded"), op("tanh", "encoded", "a"), op("matmul", "a encoded", "y")]
    tensors = [tensor("x", [64, 64]), tensor("w", [64, 64], role="parameter")]
    verified(planner.auto(graph([2, 2], tensors, ops, outputs=["y", "encoded"]), train=True))
