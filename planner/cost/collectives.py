"""The time of a collective."""

import math

from planner.cost.cluster import Cluster
from rules.mesh import Axes, Mesh


class Network:
    def __init__(self, cluster: Cluster, mesh: Mesh) -> None:
        self.cluster, self.mesh = cluster, mesh

    def time_us(self, collective: str, axes: Axes, sent: int) -> float:
        """Of one collective in every group along `axes`, in which the busiest device sends `sent` bytes."""
        inside = self.mesh.size(range(min(axes), len(self.mesh.shape))) <= self.cluster.devices_per_node
        gbps = self.cluster.intra_node_gbps if inside else self.cluster.inter_node_gbps
        latency = (5.0 if collective == "all_reduce" else 3.5) * math.log2(self.mesh.size(axes))
        return latency + sent / (0.75 * gbps * 1e3)
