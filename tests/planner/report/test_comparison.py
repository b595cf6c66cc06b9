import planner
from planner.report import diff
from tests.planner.report.plans import megatron, mlp


def test_a_plan_does_not_differ_from_itself():
    changes = diff(megatron(), megatron(), fail_over=0)
    assert {key for key, value in changes.items() if value} == {"figures", "collectives"}


def test_changes_are_folded_by_layer():
    after = planner.propagate(megatron(), pin=[f"*{name}_proj.weight=_,_" for name in ("gate", "up", "down")])
    changes = diff(megatron(), after)
    first = changes["placements"][0]
    assert (first["label"], first["before"], first["after"]) == (
        "layers.0-3.gate_proj.weight",
        "[_,tp]",
        "[_,_]",
    )
    assert [row["label"] for row in changes["reshards_removed"]] == ["layers.0-3.down_proj"]
    assert changes["reshards_added"] == []
    counts = {side: each["count"] for side, each in changes["collectives"]["all_reduce"].items()}
    assert counts["before"] - counts["after"] == 4


def test_other_settings_and_tensors_are_listed():
    changes = diff(mlp(), mlp(train=True, mesh="dp=4,tp=4"))
    assert changes["settings"]["mesh"] == {"before": "dp=2,tp=4", "after": "dp=4,tp=4"}
    assert "w1@GRAD" in changes["tensors_added"] and not changes["tensors_removed"]


def test_the_limit_is_on_growth_in_time_or_memory():
    before, after = mlp(), mlp()
    before["summary"]["step_time_us"], after["summary"]["step_time_us"] = 100, 105
    assert diff(before, after, 5)["regressions"] == []
    assert diff(before, after, 4.9)["regressions"] == ["step_time_us"]
    assert diff(after, before, 0)["regressions"] == []
    after["summary"]["memory"]["peak"] *= 2
    assert diff(before, after, 5)["regressions"] == ["peak"]
