"""The hardware that a plan is priced for."""

from importlib.resources import files
from typing import Any

from pydantic import Field

from planner.model.documents import parse_json
from planner.model.schema import Strict, validate
from rules.errors import PlannerError, suggest

DEFAULT = "h100"
RESERVE = 0.1
"""The share of memory left to the framework's workspaces and to fragmentation."""
_PRESETS = files(__package__) / "presets"


class Cluster(Strict):
    name: str = "custom"
    devices_per_node: int = Field(ge=1)
    memory_gb: float = Field(gt=0)
    tflops: float = Field(gt=0)
    memory_gbps: float = Field(gt=0)
    intra_node_gbps: float = Field(gt=0)
    inter_node_gbps: float = Field(gt=0)
    overlap: float = Field(0, ge=0, le=1)

    @property
    def memory_bytes(self) -> int:
        return int(self.memory_gb * 1e9)

    @property
    def usable_bytes(self) -> int:
        return int(self.memory_bytes * (1 - RESERVE))


def presets() -> list[str]:
    return sorted(entry.name.removesuffix(".json") for entry in _PRESETS.iterdir())


def cluster_of(given: str | dict[str, Any] | None) -> Cluster:
    """A preset by name, or a cluster object. Never a file: the service calls this with what clients send."""
    if not isinstance(given, dict):
        name = (given or DEFAULT).lower()
        if name not in presets():
            hint = suggest(name, presets()) or f" They are: {', '.join(presets())}."
            raise PlannerError("bad_cluster", f"there is no cluster preset {given!r}.{hint}", "cluster")
        given = parse_json((_PRESETS / f"{name}.json").read_bytes(), name)
    return validate(Cluster, given, "the cluster")
