"""How far a pending sum can travel through linear ops, and what resolving it there would cost."""

from planner.model.graph import Graph, Tensor
from rules.sizes import elements
from rules.tensor_type import ITEMSIZE


def discounts(graph: Graph) -> dict[Tensor, float]:
    """For each tensor that all its readers can take pending at no loss: the bytes to resolve later, over its own."""
    found: dict[Tensor, float] = {}
    later: dict[Tensor, float] = {}
    outputs = set(graph.outputs)
    for tensor in reversed(graph.tensors.values()):
        own = max(elements(tensor.type.shape), 1) * ITEMSIZE[tensor.type.dtype]
        later[tensor] = 0 if tensor.pin and tensor.pin.placement.partial else own
        readers = graph.readers[tensor]
        if tensor.producer and (tensor.pin or tensor in outputs):
            continue
        if readers and all([(slot,) in node.signature.linear for node, slot in readers]):
            onward = sum([later[output] for node, _ in readers for output in node.outputs if output in later])
            if onward <= own:
                found[tensor], later[tensor] = onward / own, onward
    return found
