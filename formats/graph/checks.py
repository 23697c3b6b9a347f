"""What must hold of a graph before anything is compiled or run from it. One may come from an edited file."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate

from strata_compile.formats.codings import CODINGS
from strata_compile.formats.codings.coding import PART_WEIGHTS
from strata_compile.formats.errors import InputError
from strata_compile.formats.form import LARGEST
from strata_compile.formats.graph.fusion import Lookup, Projection, Step, fuse, reads, writes
from strata_compile.formats.graph.operators import (
    Attend,
    Delta,
    Embed,
    Experts,
    Graph,
    Linear,
    Map,
    Norm,
    Operator,
    Rope,
    Route,
    Value,
    Weight,
    inputs_of,
    outputs_of,
    weights_of,
)
from strata_compile.formats.limits import MOST_LAYERS, MOST_NAME_CHARACTERS, MOST_TOP_K, MOST_WIDTH
from strata_compile.formats.model import Model
from strata_compile.formats.models.bounds import printable
from strata_compile.formats.models.experts import FLOATS

_MOST_OPERATORS = 1 << 15
_MOST_LIVE_VALUES = 64  # at one time. Laying out their memory takes time by the square
_MOST_PRODUCTS = 16  # of one step, whose kernel takes them all as arguments
_MOST_VOCABULARY = 500_000  # the sampler takes 12 bytes of shared memory for each 128 tokens
_MOST_HEADS = 256  # each has a ticket for each row of a window
_HEAD_STEP, _MOST_HEAD_DIM = 8, 256
_DELTA_HEAD_DIMS, _MOST_TAPS = (32, 64, 128), 8  # a block holds a head's state in its registers
_MOST_ROUTED_EXPERTS = 1 << 12  # a warp holds their logits in its registers
_MOST_WINDOW = 1 << 30  # kernels add it to a position in 32 bits
_INPUTS = {"add": 2, "multiply": 2, "scale": 1, "sigmoid": 1, "silu": 1}

_Faults = Iterator[str]


def check_graph(graph: Graph, source: str, model: Model | None = None) -> None:
    """Given a model, the graph must also go with its experts."""
    if fault := graph_fault(graph) or (model and graph_misfit(graph, model)):
        raise InputError(f"{source}: the graph cannot be run, since {fault}.\nPlan or build it again.")


def graph_fault(graph: Graph) -> str | None:
    """The first, as a clause. Each check relies on those before it."""
    checks = _sizes, _values, _layers, _weights, _rotations, _operators, _routings, _steps
    return next((fault for check in checks for fault in check(graph)), None)


def graph_misfit(graph: Graph, model: Model) -> str | None:
    """The first way in which a sound graph does not go with a model's experts, as a clause."""
    return next(_against(graph, model), None)


def _sizes(graph: Graph) -> _Faults:
    counts = {"operators": graph.operators, "values": graph.widths, "rotations": graph.rotations}
    for what, entries in counts.items():
        if len(entries) > _MOST_OPERATORS:
            yield f"it has {len(entries):,} {what}, and the limit is {_MOST_OPERATORS:,}"
    if not graph.operators or not isinstance(graph.operators[0], Embed):
        yield "it does not start with an embedding"


def _values(graph: Graph) -> _Faults:
    written: dict[Value, int] = {}
    last_read: dict[Value, int] = {}
    for time, operator in enumerate(graph.operators):
        for value in inputs_of(operator):
            if value not in written:
                yield f"{_named(operator)} reads value {value}, which nothing before it writes"
            last_read[value] = time
        for value in outputs_of(operator):
            if not 0 <= value < len(graph.widths):
                yield f"{_named(operator)} writes value {value}, which has no width"
            if value in written:
                yield f"value {value} is written twice"
            written[value] = time
    for value, width in enumerate(graph.widths):
        if value not in last_read and value != graph.logits:
            yield f"nothing reads value {value}"
        in_head = graph.operators[written[value]].layer == graph.layer_count
        most = _MOST_VOCABULARY if in_head else MOST_WIDTH
        if not 0 < width <= most:
            yield f"value {value} is {width:,} wide, and must be from 1 to {most:,}"
    changes = Counter(written.values())
    changes.subtract(last_read.values())
    if (live := max(accumulate(changes[time] for time in range(len(graph.operators))))) > _MOST_LIVE_VALUES:
        yield f"it keeps {live:,} values at once, and the limit is {_MOST_LIVE_VALUES}"


def _layers(graph: Graph) -> _Faults:
    if not 0 < graph.layer_count <= MOST_LAYERS:
        yield f"it has {graph.layer_count:,} layers, and must have from 1 to {MOST_LAYERS:,}"
    previous = -1
    for operator in graph.operators:
        if operator.layer not in (max(previous, 0), previous + 1):
            yield f"{_named(operator)} is out of order"
        if isinstance(operator, Embed) and previous >= 0:
            yield "it has a second embedding"
        if operator.layer == graph.layer_count and not isinstance(operator, Norm | Linear | Map):
            yield f"its head has a {operator.kind} operator"
        previous = operator.layer


def _weights(graph: Graph) -> _Faults:
    by_name: dict[str, Weight] = {}
    for weight in (weight for operator in graph.operators for weight in weights_of(operator)):
        name, type_name = printable(weight.name[:60]), printable(weight.type[:20])
        if not weight.name.isprintable() or not 0 < len(weight.name) <= MOST_NAME_CHARACTERS:
            yield f"{name!r} is no name for a weight"
        if by_name.setdefault(weight.name, weight) != weight:
            yield f"{name} has two types or shapes"
        if len(weight.shape) not in (1, 2) or min(weight.shape) < 1:
            yield f"{name} is neither a vector nor a matrix"
        if weight.type not in CODINGS or (len(weight.shape) == 1 and weight.type not in FLOATS):
            yield f"{name} is {type_name}, for which there are no kernels"
        if len(weight.shape) == 2 and weight.shape[1] % (block := CODINGS[weight.type].block_weights):
            yield f"{name} has rows of {weight.shape[1]:,}, and kernels take {type_name} in runs of {block}"


def _rotations(graph: Graph) -> _Faults:
    for number, rotation in enumerate(graph.rotations):
        if not rotation.frequencies or not _are_finite([*rotation.frequencies, rotation.scale]):
            yield f"rotation {number} has no frequencies, or a number that is not finite"
    used = {each.rotation for each in graph.operators if isinstance(each, Rope)}
    for number in sorted(used ^ set(range(len(graph.rotations)))):
        yield f"there is no rotation {number}" if number in used else f"nothing uses rotation {number}"


def _operators(graph: Graph) -> _Faults:
    for operator in graph.operators:
        out, widths = graph.widths[operator.out], [graph.widths[value] for value in inputs_of(operator)]
        yield from (f"{_named(operator)} {fault}" for fault in _operator(graph, operator, out, *widths))


def _operator(graph: Graph, operator: Operator, out: int, *widths: int) -> _Faults:
    match operator:
        case Embed():
            yield from _shaped(operator.table, graph.vocabulary, out)
        case Norm():
            yield from _wide(widths, out)
            if len(operator.weight.shape) != 1 or out % operator.weight.shape[0]:
                yield f"has {operator.weight.name} of shape {list(operator.weight.shape)} for rows of {out}"
            yield from _epsilon(operator.epsilon)
        case Linear():
            yield from _shaped(operator.weight, out, *widths)
            yield from _shaped(operator.bias, out)
        case Rope():
            yield from _wide(widths, out)
            pairs = len(graph.rotations[operator.rotation].frequencies)
            if 2 * pairs > operator.head_dim or out % operator.head_dim:
                yield f"turns {pairs} pairs in heads of {operator.head_dim}, in rows of {out}"
        case Attend():
            yield from _attend(operator, out, *widths)
        case Delta():
            yield from _delta(operator, out, *widths)
        case Map():
            if len(widths) != _INPUTS.get(operator.function):
                yield f"has {len(widths)} inputs for {operator.function!r:.20}"
            spreads = operator.function == "multiply" and widths[1] == 1
            yield from _wide(widths[:1] if spreads else widths, out)
            if not _are_finite([operator.constant]) or (
                operator.function != "scale" and operator.constant != 1
            ):
                yield f"has a constant of {operator.constant}"
        case Route():
            yield from _wide([graph.widths[operator.ids]], out)
            if widths[0] > _MOST_ROUTED_EXPERTS:
                yield f"chooses among {widths[0]:,} experts, and kernels take up to {_MOST_ROUTED_EXPERTS:,}"
            if out > min(widths[0], MOST_TOP_K):
                yield f"chooses {out:,} of {widths[0]:,} experts"
        case Experts():
            yield from _wide(widths[:1], out)
            yield from _wide(widths[1:2], widths[2])


def _attend(attend: Attend, out: int, *widths: int) -> _Faults:
    if not 0 < attend.kv_heads <= attend.heads <= _MOST_HEADS or attend.heads % attend.kv_heads:
        yield (
            f"has {attend.heads:,} heads on {attend.kv_heads:,} KV heads, "
            f"and kernels take equal groups of up to {_MOST_HEADS} in all"
        )
    if attend.head_dim % _HEAD_STEP or not 0 < attend.head_dim <= _MOST_HEAD_DIM:
        taken = f"multiples of {_HEAD_STEP} up to {_MOST_HEAD_DIM}"
        yield f"has heads of {attend.head_dim:,}, and kernels take {taken}"
    yield from _wide([out, widths[0], *widths[3:]], attend.heads * attend.head_dim)
    yield from _wide(widths[1:3], attend.kv_heads * attend.head_dim)
    yield from _shaped(attend.sinks, attend.heads)
    if attend.scale <= 0 or not _are_finite([2 * attend.scale]):  # kernels multiply it by log₂ e
        yield f"has a scale of {attend.scale}"
    if attend.window is not None and not 0 < attend.window <= _MOST_WINDOW:
        yield f"has a window of {attend.window:,}, and kernels take from 1 to {_MOST_WINDOW:,}"


def _delta(delta: Delta, out: int, mixed: int, gate: int, *per_head: int) -> _Faults:
    if not 0 < delta.key_heads <= delta.value_heads <= _MOST_HEADS or delta.value_heads % delta.key_heads:
        yield (
            f"has {delta.value_heads:,} value heads on {delta.key_heads:,} key heads, "
            f"and kernels take equal groups of up to {_MOST_HEADS} in all"
        )
    if delta.head_dim not in _DELTA_HEAD_DIMS:
        yield f"has heads of {delta.head_dim:,}, and kernels take {', '.join(map(str, _DELTA_HEAD_DIMS))}"
    yield from _wide([out, gate], delta.value_heads * delta.head_dim)
    yield from _wide([mixed], delta.channels)
    yield from _wide(per_head, delta.value_heads)
    if not 0 < delta.tap_count <= _MOST_TAPS:
        yield f"has a convolution of {delta.tap_count:,} taps, and kernels take from 1 to {_MOST_TAPS}"
    yield from _shaped(delta.taps, delta.channels * delta.tap_count)
    yield from _shaped(delta.rate, delta.value_heads)
    yield from _shaped(delta.alpha_bias, delta.value_heads)
    yield from _shaped(delta.norm, delta.head_dim)
    yield from _epsilon(delta.epsilon)


def _routings(graph: Graph) -> _Faults:
    """Ids are integers, and the runtime has one set of them, with its weights, for a layer."""
    routes = {each.ids: each for each in graph.operators if isinstance(each, Route)}
    layers = set()
    for operator in graph.operators:
        floats = inputs_of(operator)
        if isinstance(operator, Experts):
            floats = operator.x, operator.weights
            if operator.ids not in routes or routes[operator.ids].layer != operator.layer:
                yield f"{_named(operator)} takes its ids from no router of that layer"
            if operator.layer in layers:
                yield f"layer {operator.layer} runs its experts twice"
            layers.add(operator.layer)
        if not routes.keys().isdisjoint(floats):
            yield f"{_named(operator)} reads a router's ids as numbers"


def _steps(graph: Graph) -> _Faults:
    try:
        steps = fuse(graph)
    except InputError as error:
        yield str(error)[0].lower() + str(error)[1:].rstrip(".")
        return
    ready: set[Value] = set()
    for step in steps:
        if not reads(step) <= ready:
            yield f"layer {step.layer} has its operators in an order that no kernels serve"
        if isinstance(step, Projection) and graph.widths[step.x] % PART_WEIGHTS:
            yield f"layer {step.layer} has a norm over rows that are no multiple of {PART_WEIGHTS}"
        if isinstance(step, Projection) and len(step.products) > _MOST_PRODUCTS:
            yield f"layer {step.layer} has more than {_MOST_PRODUCTS} matrices on one input"
        if not _are_finite(_scales(step)):
            yield f"layer {step.layer} has scales whose product is not finite"
        ready.update(writes(step))
    if graph.logits not in ready or len({step.layer for step in steps}) != graph.layer_count + 1:
        yield "it has a layer that makes nothing of its own"


def _scales(step: Step) -> list[float]:
    if isinstance(step, Projection):
        return [each.scale for each in (*step.products, step.choice) if each]
    return [step.scale] if isinstance(step, Lookup) else []


def _against(graph: Graph, model: Model) -> _Faults:
    if graph.layer_count != model.layer_count:
        yield f"it has {graph.layer_count} layers, and the model {model.layer_count}"
    experts = [each for each in graph.operators if isinstance(each, Experts)]
    for layer in sorted({each.layer for each in experts} ^ {layer.index for layer in model.layers}):
        yield f"only one of it and the model has experts in layer {layer}"
    logits = {each.ids: each.logits for each in graph.operators if isinstance(each, Route)}
    for each in experts:
        top_k, count, hidden = (graph.widths[value] for value in (each.ids, logits[each.ids], each.x))
        if (top_k, count, hidden) != (model.top_k, model.experts, model.hidden):
            yield (
                f"its layer {each.layer} takes {top_k} of {count} experts of width {hidden}, "
                f"and the model {model.top_k} of {model.experts} of width {model.hidden}"
            )


def _shaped(weight: Weight | None, *shape: int) -> _Faults:
    if weight and weight.shape != shape:
        yield f"has {weight.name} of shape {list(weight.shape)}, and needs {list(shape)}"


def _epsilon(epsilon: float) -> _Faults:
    if epsilon < 0 or not _are_finite([epsilon]):
        yield f"has an epsilon of {epsilon}"


def _wide(widths: Iterable[int], wanted: int) -> _Faults:
    return (f"has a value of width {width:,}, and needs {wanted:,}" for width in widths if width != wanted)


def _are_finite(numbers: Iterable[float]) -> bool:
    """In float32."""
    return all(abs(number) <= LARGEST for number in numbers)


def _named(operator: Operator) -> str:
    return f"the {operator.kind} operator of layer {operator.layer}"
