from itertools import pairwise

import pytest
from hypothesis import given, settings

import planner
from planner.report import diff, explain, render
from tests.helpers import ROOT, collectives, random_graphs
from tests.planner.report.plans import megatron, mlp


def names(chain):
    return [step["tensor"] for step in chain["steps"]]


def test_the_chain_leads_from_the_pin():
    over_dp, over_tp = explain(mlp(), "w2")["tensors"][0]["causes"]
    assert over_tp["heading"] == "tp splits dim 0"
    assert [(step["tensor"], step["op"]) for step in over_tp["steps"]] == [
        ("w1", None),
        ("h", "up"),
        ("a", "act"),
        ("w2", "down"),
    ]
    assert over_dp["heading"] == "it is replicated over dp"


def test_a_gradient_follows_its_tensor():
    assert names(explain(mlp(train=True), "w1@GRAD")["tensors"][0]["causes"][1]) == ["w1", "w1@GRAD"]


def test_recorded_causes_that_go_round_are_not_followed():
    plan = mlp()
    listed = {each["name"]: each for each in plan["tensors"]}
    listed["h"]["causes"] = [{"mesh_dim": 1, "op": "act", "tensor": "a"}]
    assert names(explain(plan, "a")["tensors"][0]["causes"][1]) == ["w1", "h", "a"]


def test_a_clash_names_both_pins_and_a_cure():
    plan = planner.propagate(ROOT / "examples/conflict.json")
    (reshard,) = explain(plan, "join")["reshards"]
    assert [names(each["causes"][0]) for each in reshard["demands"]] == [["columns"], ["rows"]]
    assert reshard["time_us"] == pytest.approx(plan["summary"]["comm_time_us"])
    assert "faster" in reshard["verdict"]
    assert collectives(planner.propagate(plan, pin=reshard["fix"]["pins"])) == []


def test_a_cure_covers_all_the_pins_in_all_the_layers():
    plan = megatron()
    (reshard,) = explain(plan, "layers.1.down_proj")["reshards"]
    assert set(reshard["fix"]["pins"]) == {f"layers.*.{name}_proj.weight=_,_" for name in ("gate", "up", "down")}
    assert "no faster" in reshard["verdict"]
    again = planner.propagate(plan, pin=reshard["fix"]["pins"])
    assert not [each for each in collectives(again) if "down_proj" in each[0]]


def test_a_searched_plan_blames_no_pin():
    plan = planner.auto(mlp(w1=None), memory="160MiB")
    found = explain(plan, "h")
    assert all("the search chose" in chain["steps"][0]["text"] for chain in found["tensors"][0]["causes"])
    assert [each["tensor"] for each in found["op"]["operands"]] == ["x", "w1", "h"]
    assert explain(plan)["budget"] == 160 * 2**20


def test_a_searched_weight_that_is_gathered_is_only_stored_in_pieces():
    plan = mlp(w1=(0, 1))
    plan["options"]["command"] = "auto"
    del next(each for each in plan["tensors"] if each["name"] == "w1")["pin"]
    over_dp, over_tp = (chain["steps"][0]["text"] for chain in explain(plan, "w1")["tensors"][0]["causes"])
    assert "stored in pieces over dp" in over_dp and "divides its work over tp" in over_tp


@pytest.mark.parametrize(("name", "count"), [("layers.2", 1), ("layers.0-3", 4), ("layers", 4)])
def test_a_module_by_name(name, count):
    module = explain(megatron(), name)["module"]
    assert [row["count"] for row in module["weights"]] == [count] * 9
    assert [row["count"] for row in module["reshards"]] == [count] * 2


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(planner.PlannerError, match="Did you mean 'down'"):
        explain(mlp(), "dwon")


def test_a_plan_that_lacks_a_reshard_is_refused():
    with pytest.raises(planner.PlannerError, match="planner verify"):
        render(mlp() | {"reshards": []})


@pytest.mark.parametrize("figure", ["nan", "inf", -1])
def test_a_figure_that_cannot_be_drawn_is_refused(figure):
    plan = mlp()
    plan["reshards"][0]["steps"][0]["time_us"] = figure
    with pytest.raises(planner.PlannerError):
        render(plan)


@settings(max_examples=40)
@given(random_graphs(ops=(1, 5)))
def test_all_that_is_said_of_any_plan_holds(model):
    plan = planner.propagate(model)
    pinned = {each["name"] for each in plan["tensors"] if "pin" in each}
    operands = {each["name"]: {*each["inputs"], *each["outputs"]} for each in plan["ops"]}
    for name in [each["name"] for each in plan["tensors"]]:
        found = explain(plan, name)
        for chain in found["tensors"][0]["causes"]:
            assert len(chain["steps"]) == 1 or names(chain)[0] in pinned
            for before, after in pairwise(chain["steps"]):
                assert {before["tensor"], after["tensor"]} <= operands[after["op"]]
        for reshard in (each for each in found["reshards"] if each["fix"]):
            again = planner.propagate(plan, pin=reshard["fix"]["pins"])
            assert again["summary"]["step_time_us"] == pytest.approx(reshard["fix"]["step_time_us"])
            assert reshard["tensor"] in [row["tensor"] for row in diff(plan, again)["reshards_removed"]]
    assert render(plan)
