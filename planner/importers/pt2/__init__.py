"""Programs from `torch.export`: a `.pt2` archive, which is read without torch, or one in memory."""

from pathlib import Path
from typing import Any

from planner.importers.original import Original
from planner.importers.pt2.archive import opened
from planner.importers.pt2.translation import translate
from planner.model.documents import Document


def read_pt2(path: Path) -> Document:
    """Nothing is unpickled, and no other file is opened."""
    with opened(path) as program:
        return translate(program)


def read_program(exported_program: Any) -> Document:
    from planner.importers.pt2.live import serialized

    return translate(serialized(exported_program))


def original(path: Path) -> Original:
    from planner.importers.pt2.live import runnable

    with opened(path) as program:
        return runnable(program, translate(program))
