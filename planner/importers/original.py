"""The model file behind a graph, for holding a plan against it."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from rules.arrays import Array


class Original(NamedTuple):
    weights: Mapping[str, Array]
    """The file's parameters and constants, by their names in the graph."""
    run: Callable[[Mapping[str, Array]], Mapping[str, Array]]
    """Runs the file in its own framework: from the graph's inputs to its outputs, by name."""
