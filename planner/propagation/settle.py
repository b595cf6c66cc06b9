"""From the fixpoint to one layout for each op.

A forward sweep chooses each op's cheapest layout. A split that nothing upstream forces is only
*offered*: the reverse sweep withdraws it unless every reader takes it, since slicing a whole tensor
is free and gathering a split one is not.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, reduce

from planner.cost.moves import common
from planner.cost.prices import Prices
from planner.model.graph import Graph, Node, Tensor
from planner.plan.plan import Causes
from planner.propagation.choice import Demand, Supply, choose
from planner.propagation.pending import discounts
from planner.propagation.spread import extended
from rules.binding import BoundOp
from rules.placement import Pin, Placement
from rules.signature import Signature
from rules.strategy import Layout, allows, lay_out


def _shared(a: Placement, b: Placement) -> Placement:
    """The splits that both start with: either is a slice of it."""
    return Placement(a.dims if a.dims == b.dims else tuple(map(common, a.dims, b.dims)))


class Settler:
    def __init__(self, prices: Prices, known: dict[Tensor, Placement], causes: Causes) -> None:
        self.prices, self.known, self.causes = prices, known, causes
        self.layouts: dict[Node, Layout] = {}
        self.held: dict[Tensor, Placement] = {}
        self._copies: dict[Tensor, tuple[Placement, ...]] = {}
        self._choose: Callable[..., Layout] = cache(lambda *state: choose(*state, prices))
        self._offer: Callable[..., tuple[Layout, float, float]] = cache(self._price_offer)
        self._without: Callable[[Signature, Layout, frozenset[int]], Layout | None] = cache(self._drop)

    def forward(self, graph: Graph) -> None:
        self._begin(graph)
        offers: dict[Node, Layout] = {}
        regret: dict[Tensor, float] = {}
        for node in graph.nodes:
            demands = tuple([self._demand(tensor, self.known[tensor], tensor.pin) for tensor in node.outputs])
            supplies = self._supplies(node)
            layout = self.layouts[node] = self._choose(node.op, None, supplies, demands)
            firm = layout
            if not any([tensor.pin for tensor in node.outputs]):
                bare, slower, gather = self._offer(
                    node.op, layout, tuple([each.copies[0] for each in supplies])
                )
                # Withdrawing a split repeats work upstream; once that costs more than a gather, it stands.
                if (
                    bare != layout
                    and (lost := slower + max([regret.get(t, 0) for t in node.inputs], default=0)) <= gather
                ):
                    firm = offers[node] = bare
                    regret |= dict.fromkeys(node.outputs, lost)
            self._record(node, firm, demands)
        for node in reversed(offers):
            self._withdraw(node, offers[node])
        self._place_sources(graph.sources)
        self._trace_causes(graph.nodes)

    def backward(self, graph: Graph) -> None:
        """Place the ops that training added to the graph that `forward` has placed."""
        seeds = self._begin(graph)
        added = graph.nodes[len(self.layouts) :]
        for node in added:
            if node.phase == "recompute" and node.forward:
                self.layouts[node] = self.layouts[node.forward]
                for copy, original in zip(node.outputs, node.forward.outputs, strict=True):
                    self.held[copy], self._copies[copy] = self.held[original], (self.held[original],)
            elif node.phase == "update":
                self.layouts[node] = self.prices.elementwise_layout(node.op, self.held[node.inputs[0]])
                self.held[node.outputs[0]] = self.held[node.inputs[0]]
            else:
                demands = tuple(map(self._gradient_demand, node.outputs))
                tied = node.forward and self.layouts[node.forward].strategy
                self.layouts[node] = self._choose(node.op, tied, self._supplies(node), demands)
                self._record(node, self.layouts[node], demands)
        self._place_sources(seeds)

    def _begin(self, graph: Graph) -> list[Tensor]:
        self._graph, self._outputs, self._discounts = graph, set(graph.outputs), discounts(graph)
        shared = ((tensor, readers) for tensor, readers in graph.readers.items() if len(readers) > 1)
        self._sharers = Counter((tensor, node.type) for tensor, readers in shared for node, _ in readers)
        sources = [tensor for tensor in graph.sources if tensor not in self.held]
        for tensor in sources:
            self._copies[tensor] = (
                tensor.pin.placement if tensor.pin else Placement.replicated(tensor.type.rank),
            )
        return sources

    def _supplies(self, node: Node) -> tuple[Supply, ...]:
        readers, discounts = self._graph.readers, self._discounts
        return tuple(
            [
                Supply(
                    self._copies[t],
                    bool(t.pin),
                    len(readers[t]) == 1 or t in discounts,
                    self._sharers.get((t, node.type), 1),
                )
                for t in node.inputs
            ]
        )

    def _demand(self, tensor: Tensor, wanted: Placement, pin: Pin | None) -> Demand:
        return Demand(
            wanted, pin, bool(self._graph.readers[tensor]), 1 if pin else self._discounts.get(tensor, 1)
        )

    def _gradient_demand(self, gradient: Tensor) -> Demand:
        tensor = gradient.gradient_of
        assert tensor
        if tensor.producer:
            wanted = self.layouts[tensor.producer].outputs[tensor.producer.outputs.index(tensor)].pending(())
            return self._demand(gradient, wanted, None)
        finished = gradient.name == f"{tensor.name}@GRAD"
        return self._demand(gradient, self.held[tensor], Pin(self.held[tensor]) if finished else None)

    def _record(self, node: Node, layout: Layout, demands: Sequence[Demand]) -> None:
        for slot, tensor in node.reads():
            if layout.inputs[slot] not in self._copies[tensor]:
                self._copies[tensor] += (layout.inputs[slot],)
        for tensor, written, demand in zip(node.outputs, layout.outputs, demands, strict=True):
            finished = demand.pin or (written.partial and tensor in self._outputs)
            self.held[tensor] = demand.target(written) if finished else written
            self._copies[tensor] = (self.held[tensor],)

    def _drop(self, signature: Signature, layout: Layout, axes: frozenset[int]) -> Layout | None:
        """The layout without these axes, if the full one is a slice of it."""
        old = layout.strategy.splits
        new = tuple(tuple(axis for axis in own if axis not in axes) for own in old)
        if any(own[: len(kept)] != kept for own, kept in zip(old, new, strict=True)):
            return None
        return (
            lay_out(signature, layout.strategy._replace(splits=new))
            if allows(signature, new, self.prices.mesh)
            else None
        )

    def _price_offer(
        self, op: BoundOp, layout: Layout, inputs: tuple[Placement, ...]
    ) -> tuple[Layout, float, float]:
        """The layout without the splits that no input forces, its extra time, and that of gathering them instead."""
        signature, prices = op.signature, self.prices
        forced = {
            axis for slot, held in enumerate(inputs) if slot not in signature.shape_only for axis in held.axes
        }
        forced.update(axis for written in layout.outputs for axis in written.partial)
        bare = self._drop(signature, layout, frozenset(sum(layout.strategy.splits, ())) - forced) or layout
        gathers = map(prices.route, signature.output_types, layout.outputs, bare.outputs)
        return (
            bare,
            prices.op_time_us(op, bare) - prices.op_time_us(op, layout),
            sum(route.time_us for route in gathers),
        )

    def _taken(self, tensor: Tensor) -> list[Placement]:
        return [self.layouts[node].inputs[slot] for node, slot in self._graph.readers[tensor]]

    def _withdraw(self, node: Node, bare: Layout) -> None:
        layout = self.layouts[node]
        refused = {
            axis
            for tensor, written, firm in zip(node.outputs, layout.outputs, bare.outputs, strict=True)
            for kept in [reduce(_shared, self._taken(tensor), written).split_axes + firm.split_axes]
            for axis in written.split_axes
            if axis not in kept
        }
        layout = self.layouts[node] = self._without(node.signature, layout, frozenset(refused)) or bare
        for tensor, written in zip(node.outputs, layout.outputs, strict=True):
            self.held[tensor] = extended(self.held[tensor], written)

    def _place_sources(self, sources: Sequence[Tensor]) -> None:
        for tensor in sources:
            start = self._copies[tensor][0]
            offer = reduce(_shared, self._taken(tensor) or [self.known.get(tensor, start)])
            self.held[tensor] = extended(start, offer, tensor.pin)

    def _trace_causes(self, nodes: Sequence[Node]) -> None:
        """Add the causes of the axes that the ops' choices brought, beyond what the fixpoint knew."""
        for node in nodes:
            for tensor in node.outputs:
                for axis in () if tensor.pin else self.held[tensor].axes:
                    if axis not in self.causes.get(tensor, ()):
                        givers = [each for each in node.inputs if axis in self.held[each].axes]
                        self.causes.setdefault(tensor, {}).update(
                            [(axis, (node, each)) for each in givers[:1]]
                        )
