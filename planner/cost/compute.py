"""The time of an op on the busiest device."""

from planner.cost.cluster import Cluster
from rules.binding import BoundOp
from rules.mesh import Mesh
from rules.sizes import counted
from rules.strategy import Layout


def op_time_us(op: BoundOp, layout: Layout, cluster: Cluster, mesh: Mesh) -> float:
    """It depends on the layout's splits alone, not on what is pending."""
    signature = op.signature
    if signature.view:
        return 0.0
    flops = float(counted(signature.flops))
    for factor, axes in enumerate(layout.strategy.splits):
        size = counted(signature.sizes[factor])
        share = -(-size // mesh.size(axes)) / size if axes else 1
        flops *= share * (2 - share) if factor == signature.causal_factor else share
    read = (
        entry
        for i, entry in enumerate(zip(layout.inputs, signature.input_types, strict=True))
        if i not in signature.shape_only
    )
    written = zip(layout.outputs, signature.output_types, strict=True)
    touched = sum(placement.local_bytes(tensor, mesh) for placement, tensor in (*read, *written))
    return 2.5 + max(flops / (0.72 * cluster.tflops * 1e6), touched / (0.9 * cluster.memory_gb_per_s * 1e3))
