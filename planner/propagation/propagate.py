"""Pins in, plan out."""

from collections.abc import Sequence

from planner.cost.prices import Prices
from planner.model.backward import Trainer
from planner.model.blocks import Block, repeated_blocks
from planner.model.graph import Graph, Notice, Tensor
from planner.model.options import Options
from planner.plan.memory import measure
from planner.plan.plan import Plan, schedule
from planner.propagation.settle import Settler
from planner.propagation.spread import spread


def propagate(graph: Graph, prices: Prices, options: Options) -> Plan:
    if not options.train:
        return place(graph, graph, prices)
    trainer = Trainer(graph, options.optimizer)
    blocks = recomputable(graph, options.recompute)

    def recomputing(count: int) -> Plan:
        return place(graph, trainer.step(blocks[:count]), prices, options.regather)

    fewest, most = 0 if options.recompute == "auto" else len(blocks), len(blocks)
    while fewest < most:  # the fewest blocks that make the step fit the device
        middle = (fewest + most) // 2
        fits = measure(recomputing(middle)).peak <= prices.cluster.usable_bytes
        fewest, most = (fewest, middle) if fits else (middle + 1, most)
    return recomputing(most)


def recomputable(graph: Graph, recompute: str) -> list[Block]:
    blocks = [] if recompute == "none" else [block for run in repeated_blocks(graph) for block in run]
    if recompute == "full" and not blocks:
        graph.warnings.append(
            Notice("no_blocks", "The graph has no repeated block, so nothing is recomputed.", "recompute")
        )
    return blocks


def place(forward: Graph, step: Graph, prices: Prices, regather: bool = False) -> Plan:
    """Place `step`, which is `forward` itself or its training step."""
    pinned = [tensor for tensor in forward.tensors.values() if tensor.pin]
    weights = [tensor for tensor in pinned if tensor.is_weight]
    inputs = [tensor for tensor in pinned if not tensor.is_weight and not tensor.producer]
    inner = [tensor for tensor in pinned if not tensor.is_weight and tensor.producer]
    regathered = [tensor for tensor in forward.tensors.values() if tensor.is_weight] if regather else []

    def attempt(rounds: Sequence[list[Tensor]]) -> Plan:
        settler = Settler(prices, *spread(forward, rounds))
        settler.forward(forward)
        if step is not forward:
            settler.backward(step)
        plan = schedule(step, prices, settler.layouts, settler.held, regathered)
        plan.causes = settler.causes
        return plan

    # Inputs go before weights, so that a split weight does not displace the batch split. A pin inside the
    # graph may mean either: a batch split, or a sequence split that should yield to tensor-parallel weights.
    orders = [[inputs + inner, weights], *([[inputs, weights, inner]] if inner and weights else [])]
    return min(map(attempt, orders), key=lambda plan: round(plan.step_time_us, 6))
