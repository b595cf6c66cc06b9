"""How each ONNX op is written with ours, one family a file."""

import importlib
import pkgutil

from planner.importers.onnx.ops.table import HANDLERS

__all__ = ["HANDLERS"]

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
