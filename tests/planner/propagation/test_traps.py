"""The graphs that other planners got wrong. Each plan must also verify."""

import pytest

import planner
from tests.helpers import cases, collectives, held, verified

TRAPS = {trap["id"]: trap["graph"] for trap in cases("traps.jsonl")}
EXPECTED = {
    "partial-plus-scalar": [("all_reduce", [0], 16)],
    "row-parallel-bias": [("all_reduce", [0], 96)],
    "partial-through-nonlinear": [("all_reduce", [0], 64)],
    "mean-uneven": [("all_reduce", [0], 4)],
    "argmax-sharded-axis": [("all_gather", [0], 64)],
    "flatten-inner-sharded": [("all_gather", [1], 64)],
    "gqa-kv-heads-below-tp": [("all_gather", [0], 96)],
    "mesh-axis-order-on-one-dim": [("all_gather", [1], 32), ("all_gather", [0, 1], 96)],
    "vocab-sharded-tied-embedding": [("all_reduce", [0], 64)],
    "reduce-before-slice": [("reduce_scatter", [1], 64), ("all_reduce", [0], 64)],
    "reduce-scatter-not-all-reduce": [("reduce_scatter", [0], 192)],
    "no-full-rematerialization": [("all_to_all", [0], 1536), ("all_to_all", [1], 1024)],
}


@pytest.mark.parametrize("name", TRAPS)
def test_the_plan_is_the_right_one(name):
    found = collectives(verified(planner.propagate(TRAPS[name])))
    assert [step[1:] for step in found] == EXPECTED[name]


def test_a_fully_split_leading_dim_merges_for_free():
    assert held(planner.propagate(TRAPS["flatten-inner-sharded"]))["d"] == [[0, 1], -1]


def test_heads_that_do_not_divide_are_warned_of():
    (warning,) = planner.propagate(TRAPS["gqa-kv-heads-below-tp"])["warnings"]
    assert "2 heads" in warning["message"]
    assert "4 devices" in warning["message"]


def test_a_tied_table_stays_split_as_the_head():
    placements = held(planner.propagate(TRAPS["vocab-sharded-tied-embedding"]))
    assert placements["wt"] == placements["logits"] == [-1, 0]


def test_dropping_the_major_axis_costs_more_than_the_minor():
    reshards = planner.propagate(TRAPS["mesh-axis-order-on-one-dim"])["reshards"]
    minor, major = (sum(step["time_us"] for step in reshard["steps"]) for reshard in reshards)
    assert minor < major
