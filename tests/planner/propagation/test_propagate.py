import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import planner
from tests.helpers import collectives, graph, held, op, parameter, random_graphs, tensor, verified


def plan_or_none(model, **options):
    try:
        return planner.propagate(model, **options)
    except planner.PlannerError as error:
        assert error.code == "no_parameters"


@settings(max_examples=250)
@given(random_graphs(), st.booleans(), st.randoms())
def test_random_plans_verify_keep_their_pins_and_ignore_the_order(model, train, random):
    if not (plan := plan_or_none(model, train=train, regather=train)):
        return
    placed = {each["name"]: each for each in verified(plan)["tensors"]}
    for pin in (each for each in model["tensors"] if "dims_mapping" in each):
        assert placed[pin["name"]]["partial"] == pin["partial"]
        assert all(a in ("?", b) for a, b in zip(pin["dims_mapping"], placed[pin["name"]]["dims_mapping"], strict=True))
    random.shuffle(model["ops"])
    assert (
        planner.propagate(model, train=train, regather=train)
        == plan
        == planner.propagate(plan, train=train, regather=train)
    )


def test_an_unpinned_tensor_is_not_split_only_to_be_gathered():
    tensors = [tensor("x", [8, 8]), parameter("w", [8, 8], [0, -1])]
    plan = planner.propagate(
        graph([2], tensors, [op("relu", "x", "h"), op("matmul", "h w", "y"), op("softmax", "h", "z")])
    )
    assert [name for name, *_ in collectives(plan)] == ["y"]


def test_a_pending_sum_is_resolved_where_it_is_smallest():
    ops = [
        op("cast", "a", "wide", dtype="float64"),
        op("sum", "wide", "small", axis=[0]),
        op("expand", "small", "big", shape=[4096, 512]),
    ]
    plan = planner.propagate(graph([2], [tensor("a", [512, 512], [-1, -1], partial=[0])], ops))
    assert collectives(plan) == [("small", "all_reduce", [0], 4096)]


def test_two_pending_sums_are_added_before_one_reduction():
    tensors = [tensor(name, [64], [-1], partial=[0]) for name in "ab"]
    assert collectives(planner.propagate(graph([2], tensors, [op("add", "a b", "c")]))) == [
        ("c", "all_reduce", [0], 256)
    ]


def test_readers_share_a_reshard():
    ops = [op("softmax", "x", "a"), op("cumsum", "x", "b")]
    (reshard,) = planner.propagate(graph([2], [tensor("x", [4, 4], [-1, 0])], ops))["reshards"]
    assert reshard["consumers"] == ["softmax@a", "cumsum@b"]


@pytest.mark.parametrize(("rows", "moved"), [(8, "x"), (8192, "w")])
def test_in_a_conflict_the_smaller_tensor_moves(rows, moved):
    tensors = [tensor("x", [rows, 1024], [0, -1]), parameter("w", [1024, 1024], [-1, 0])]
    assert [name for name, *_ in collectives(planner.propagate(graph([4], tensors, [op("matmul", "x w", "y")])))] == [
        moved
    ]


def test_a_tensor_read_for_its_shape_is_not_resharded():
    tensors = [tensor("x", [4, 4], [0, -1]), tensor("y", dims_mapping=[-1, 0])]
    assert verified(planner.propagate(graph([2], tensors, [op("full_like", "x", "y", value=1)])))["reshards"] == []


def test_a_mesh_dim_of_size_one_costs_nothing():
    tensors = [tensor("x", [4, 4], [-1, 0]), parameter("w", [4, 4], [0, -1])]
    plan = verified(planner.propagate(graph([1], tensors, [op("matmul", "x w", "y")]), train=True))
    assert (plan["summary"]["collectives"], plan["summary"]["comm_time_us"]) == ({}, 0)


def test_nothing_is_assumed_to_divide_an_unknown_size():
    model = graph(
        [2],
        [tensor("x", ["b", 6, 4], [0, -1, -1])],
        [op("relu", "x", "h"), op("reshape", "h", "y", shape=[-1, 4])],
    )
    vague, known = verified(planner.propagate(model)), planner.propagate(model, dim="b=4")
    assert (held(vague)["h"], held(vague)["y"], held(known)["y"]) == ([0, -1, -1], [-1, -1], [0, -1])
    assert vague["tensors"][-1]["shape"] == ["6*b", 4]
    assert vague["tensors"][-1]["local_shape"] == [-1, 4]
    assert "--dim b=N" in vague["warnings"][0]["message"]
    assert (
        planner.propagate(vague, dim="b=4")
        == known
        == planner.propagate(planner.propagate(model, dim="b=7"), dim="b=4")
    )


def test_an_op_with_no_rule_runs_replicated_unless_strict():
    model = graph([2], [tensor("x", [4, 4], [0, -1]), tensor("y", [4])], [op("mystery", "x", "y")])
    plan = planner.propagate(model)
    assert collectives(plan) == [("x", "all_gather", [0], 32)]
    assert "'mystery'" in plan["warnings"][0]["message"]
    assert "32 bytes" in plan["warnings"][0]["message"]
    assert [each["code"] for each in planner.verify(plan)["unchecked"]] == ["no_kernel"]
    with pytest.raises(planner.PlannerError, match="no op 'mystery'"):
        planner.propagate(model, strict=True)


@pytest.mark.parametrize("soft", [False, True])
def test_the_expanded_loss_works_on_split_classes(soft):
    label = tensor("label", [4, 7]) if soft else tensor("label", [4, 1], dtype="int64")
    ops = [op("cross_entropy_with_softmax", "x label", "p loss", soft_label=soft, ignore_index=3)]
    plan = verified(planner.propagate(graph([2], [parameter("x", [4, 7], [-1, 0]), label], ops), train=True))
    assert {kind for _, kind, *_ in collectives(plan)} == {"all_reduce"}
    assert held(plan)["p"] == [-1, 0]


@pytest.mark.parametrize("attrs", [{"is_test": False}, {"is_test": True, "trainable_statistics": True}])
def test_batch_norm_in_training_reduces_only_its_statistics(attrs):
    tensors = [tensor("x", [5, 3, 4], [0, -1, -1]), *(parameter(name, [3]) for name in "mvsb")]
    plan = verified(planner.propagate(graph([2], tensors, [op("batch_norm", "x m v s b", "y", **attrs)])))
    assert [step[1:] for step in collectives(plan)] == [("all_reduce", [0], 12)] * 2


def test_a_pending_integer_sum_is_finished_before_it_changes_dtype():
    tensors = [tensor("a", [64, 4], [-1, -1], partial=[0], dtype="uint8"), tensor("b", [64, 4])]
    plan = verified(planner.propagate(graph([2], tensors, [op("multiply", "a b", "c"), op("sum", "c", "y")])))
    assert [name for name, *_ in collectives(plan)] == ["a"]


@pytest.mark.parametrize(("start", "size"), [("-n", "n"), ("n", "-1*n+16"), ("16-n", -1)])
def test_a_symbolic_slice(start, size):
    plan = planner.propagate(
        graph([2], [tensor("x", [16])], [op("slice", "x", "y", axes=[0], starts=[start], ends=[16])])
    )
    assert plan["tensors"][-1]["shape"] == [size]


def test_a_training_flag_without_train_is_warned_of():
    plan = planner.propagate(graph([2], [tensor("x", [4])], [op("relu", "x", "y")]), recompute="full")
    assert [warning["where"] for warning in plan["warnings"]] == ["recompute"]


@pytest.mark.parametrize("command", [planner.propagate, planner.auto])
def test_an_outputs_gradient_arrives_as_the_output_is_held(command):
    tensors = [tensor("x", [8, 8], [-1, 0]), parameter("w", [8, 8], [0, -1]), tensor("y", dims_mapping=[0, -1])]
    plan = verified(command(graph([2], tensors, [op("matmul", "x w", "y")]), train=True))
    assert held(plan)["y@GRAD"] == [0, -1]


def test_a_plans_pins_follow_their_mesh_dims_to_a_new_mesh():
    plan = planner.propagate(graph([1], [tensor("x", [8, 8])], [op("relu", "x", "y")]), mesh="a=2,b=4", pin="x=a,?")
    assert held(planner.propagate(plan, mesh="b=4,a=2"))["x"] == [1, -1]


def test_a_plan_that_does_not_fit_the_device_is_warned_of():
    plan = planner.propagate(graph([2], [tensor("x", [2**20, 2**20])], [op("relu", "x", "y")]))
    assert [warning["code"] for warning in plan["warnings"]] == ["out_of_memory"]
