"""The meshes that `--devices` tries."""

import math
from collections.abc import Iterator


def _factorings(count: int, parts: int) -> Iterator[tuple[int, ...]]:
    if parts == 1:
        yield (count,)
        return
    for last in range(2, count // 2 + 1):
        if count % last == 0:
            yield from ((*rest, last) for rest in _factorings(count // last, parts - 1))


def mesh_shapes(devices: int, per_node: int) -> list[tuple[int, ...]]:
    """Fewest dims first. The last of two dims stays inside a node; three dims meet at the node's edge."""
    node = devices if devices <= per_node else math.gcd(devices, per_node)
    flat = [(devices // last, last) for last in range(node, 1, -1) if node % last == 0 and last < devices]
    inside = [(devices // node, *pair) for pair in _factorings(node, 2)] if node < devices else _factorings(node, 3)
    outside = [(*pair, node) for pair in _factorings(devices // node, 2) if pair[0] >= pair[1] and node > 1]
    return [(devices,), *flat, *inside, *outside]
