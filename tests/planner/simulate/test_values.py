from planner.simulate.reference import evaluate


def test_a_mask_whose_running_sum_indexes_a_table_is_drawn_as_a_mask():
    graph = {
        "tensors": [
            {"name": "mask", "shape": [4, 16], "dtype": "int64"},
            {"name": "table", "shape": [20, 2]},
        ],
        "ops": [
            {"type": "cumsum", "inputs": ["mask"], "outputs": ["positions"]},
            {"type": "embedding", "inputs": ["positions", "table"], "outputs": ["y"]},
        ],
    }
    assert set(evaluate(graph, {})["mask"].flat) == {0, 1}
