"""The requests that the OpenAPI page offers to try."""

from typing import Any

GRAPH: dict[str, Any] = {
    "mesh": {"shape": [2, 4], "dim_names": ["dp", "tp"]},
    "dims": {"batch": 32},
    "tensors": [
        {"name": "x", "shape": ["batch", 64], "dims_mapping": ["dp", -1]},
        {"name": "w1", "shape": [64, 256], "role": "parameter", "dims_mapping": [-1, "tp"]},
        {"name": "w2", "shape": [256, 64], "role": "parameter"},
    ],
    "ops": [
        {"name": "up", "type": "matmul", "inputs": ["x", "w1"], "outputs": ["h"]},
        {"name": "act", "type": "gelu", "inputs": ["h"], "outputs": ["a"]},
        {"name": "down", "type": "matmul", "inputs": ["a", "w2"], "outputs": ["y"]},
    ],
    "outputs": ["y"],
}

ONE_OP: dict[str, Any] = {
    "op": "matmul",
    "direction": "forward",
    "mesh": [2, 4],
    "inputs": [{"shape": [32, 256], "dims_mapping": [0, 1]}, {"shape": [256, 64], "dims_mapping": [1, -1]}],
}
