"""The table of lowerings: each writes one aten op as the planner's ops.

A lowering takes the writer and the op's arguments under torch's names and with torch's defaults, `self` and
`input` being `x`. An op's overloads are told apart by their arguments. One with an argument that no lowering
names has no rule, so none is ever ignored by accident.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import TypeVar

from planner.importers.pt2.writer import Unsupported, Value

Lowering = Callable[..., Value | Sequence[Value]]
_Function = TypeVar("_Function", bound=Lowering)
LOWERINGS: dict[str, list[Lowering]] = {}


def add(table: Mapping[str, Lowering]) -> None:
    """Each key is one or more space-separated names of aten ops."""
    for names, lowering in table.items():
        for name in names.split():
            LOWERINGS.setdefault(name, []).append(lowering)


def lowers(names: str) -> Callable[[_Function], _Function]:
    def decorate(lowering: _Function) -> _Function:
        add({names: lowering})
        return lowering

    return decorate


def lowering_of(op: str, arguments: Iterable[str]) -> Lowering:
    return _matching(op if op in LOWERINGS else op.removesuffix("_copy"), tuple(arguments))


@lru_cache(maxsize=4096)
def _matching(op: str, arguments: tuple[str, ...]) -> Lowering:
    for lowering in LOWERINGS.get(op, ()):
        try:
            inspect.signature(lowering).bind(None, **dict.fromkeys(arguments))
        except TypeError:
            continue
        return lowering
    raise Unsupported
