import json

import pytest

import planner
from tests.helpers import ROOT, held, verified

STORED = ROOT / "tests/data/version1"


@pytest.mark.parametrize("name", ["plan.json", "searched_plan.json"])
def test_a_stored_plan_verifies_and_holds_its_graph(name):
    verified(STORED / name)
    assert held(planner.propagate(STORED / name)) == held(planner.propagate(STORED / "graph.json"))


def test_a_stored_cluster_opens_whole():
    cluster = planner.propagate(STORED / "graph.json", cluster=STORED / "cluster.json")["cluster"]
    assert json.loads((STORED / "cluster.json").read_text()).items() <= cluster.items()
