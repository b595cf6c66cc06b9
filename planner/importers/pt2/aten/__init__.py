"""Lowerings of aten ops, one file a family. Importing them fills the table."""

from planner.importers.pt2.aten import (  # noqa: F401
    attention,
    creation,
    images,
    indexing,
    layout,
    linalg,
    normalization,
    pointwise,
    recurrent,
    reductions,
)
from planner.importers.pt2.aten.table import lowering_of

__all__ = ["lowering_of"]
