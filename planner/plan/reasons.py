"""Why each reshard is there, and what a user should be warned of."""

from collections import defaultdict

from planner.cost.moves import common
from planner.model.graph import Node, Notice
from planner.plan.plan import Plan, Reshard
from rules.binding import is_known
from rules.errors import suggest
from rules.sizes import divides


def reason(plan: Plan, reshard: Reshard) -> str:
    tensor, mesh = reshard.tensor, plan.graph.mesh
    source, target = reshard.source.describe(mesh), reshard.target.describe(mesh)
    if tensor.producer and reshard.target == plan.held[tensor]:
        if tensor.pin:
            why = "it is pinned"
        elif tensor.gradient_of and tensor.gradient_of.role == "parameter":
            why = "its parameter is held"
        else:
            why = "its readers share it" if plan.graph.readers[tensor] else "as an output it ends"
        return f"{tensor.producer.name} writes it {source}, but {why} {target}"
    node = reshard.consumers[0]
    return f"it is {source}, but {node.name} ({node.type}) reads it {target}{_obstacle(plan, reshard, node)[0]}"


def _obstacle(plan: Plan, reshard: Reshard, node: Node) -> tuple[str, bool]:
    """What keeps the op from reading the tensor as it is, and whether that is a size that does not divide."""
    mesh, signature, layout = plan.graph.mesh, node.signature, plan.layouts[node]
    slot = next(i for i, tensor in node.reads if tensor is reshard.tensor and layout.inputs[i] == reshard.target)
    if set(reshard.source.partial) - set(reshard.target.partial):
        return f": it needs the {reshard.source.kind} finished", False
    dims = zip(signature.inputs[slot], reshard.source.dims, reshard.target.dims, strict=True)
    for dim, (factors, had, has) in enumerate(dims):
        if not (lost := had[len(common(had, has)) :]):
            continue
        if not factors or factors[0] in signature.whole:
            return f": it needs dim {dim} whole", False
        for factor in factors:
            size, pieces = signature.sizes[factor], mesh.size(layout.strategy.splits[factor])
            compound = any(factor in each and len(each) > 1 for t in signature.inputs + signature.outputs for each in t)
            if compound and pieces != size and not divides(pieces * mesh.size(lost[:1]), size):
                devices = pieces * mesh.size(lost[:1])
                return f": its {size} heads or groups in dim {dim} do not divide over {devices} devices", True
            if pieces != size:
                break
        operands = zip(node.inputs + node.outputs, layout.inputs + layout.outputs, strict=True)
        for other, placement in operands:
            if other is not reshard.tensor and lost[0] in placement.split_axes:
                return f": it uses {mesh.name(lost[0])} as {other.name} does", False
    return "", False


def warnings(plan: Plan) -> list[Notice]:
    return [*plan.graph.warnings, *_replicated_ops(plan), *_indivisible(plan), *_empty_pieces(plan)]


def _and_more(count: int) -> str:
    return f" The same holds for {count - 1} more." if count > 1 else ""


def _replicated_ops(plan: Plan) -> list[Notice]:
    by_type: defaultdict[str, list[Node]] = defaultdict(list)
    for node in plan.graph.nodes:
        if not node.op.op_type.kernel and not is_known(node.type, plan.graph.op_types):
            by_type[node.op.op_type.name].append(node)
    gathers: defaultdict[str, list[Reshard]] = defaultdict(list)
    for reshard in plan.reshards if by_type else ():
        for name in {node.op.op_type.name for node in reshard.consumers}:
            gathers[name].append(reshard)
    return [
        Notice(
            "no_rule",
            f"There is no rule for {name!r}, so op {nodes[0].name!r} runs replicated.{_and_more(len(nodes))}"
            f" Gathering the inputs costs {sum(each.bytes for each in gathers[name]):,} bytes a device and"
            f" {sum(each.time_us for each in gathers[name]):.1f} us."
            + (suggest(name, plan.graph.op_types) or " Declare it under `custom_ops` to split it."),
            nodes[0].name,
        )
        for name, nodes in by_type.items()
    ]


def _indivisible(plan: Plan) -> list[Notice]:
    found: defaultdict[str, list[Reshard]] = defaultdict(list)
    for reshard in plan.reshards:
        if reshard.consumers and reshard.consumers[0].phase == "forward" and reshard.bytes:
            cause, indivisible = _obstacle(plan, reshard, reshard.consumers[0])
            found[cause] += [reshard] * indivisible
    return [
        Notice(
            "indivisible",
            f"Tensor {each[0].tensor.name!r} is resharded for {each[0].consumers[0].name!r}{cause}."
            + _and_more(len(each)),
            each[0].tensor.name,
        )
        for cause, each in found.items()
        if each
    ]


def _empty_pieces(plan: Plan) -> list[Notice]:
    mesh = plan.graph.mesh
    found = [
        (tensor.name, f"dim {dim} of size {size} into {mesh.size(axes)} pieces")
        for tensor in plan.graph.tensors.values()
        if tensor.pin
        for dim, (size, axes) in enumerate(zip(tensor.type.shape, tensor.pin.placement.dims, strict=True))
        if axes and isinstance(size, int) and size < mesh.size(axes)
    ]
    return [
        Notice(
            "empty_pieces",
            f"The pin on {name!r} splits {what}, so some devices hold nothing.{_and_more(len(found))}",
            name,
        )
        for name, what in found[:1]
    ]
