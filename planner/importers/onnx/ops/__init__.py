"""How each ONNX op is written with ours, one family a file."""

from planner.importers.onnx.ops import control, elementwise, indexing, layout, nn, reduction, windows  # noqa: F401
from planner.importers.onnx.ops.table import HANDLERS

__all__ = ["HANDLERS"]
