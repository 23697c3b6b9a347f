"""What must hold of a graph before anything is compiled or run from it. One may come from an edited file."""

from collections import Counter
from itertools import accumulate

from strata_compile.formats.codings import CODINGS
from strata_compile.formats.codings.coding import PART_WEIGHTS
from strata_compile.formats.errors import InputError
from strata_compile.formats.graph.draft import draft_of, without_draft
from strata_compile.formats.graph.fusion import Chain, Lookup, Projection, Step, fuse, reads, writes
from strata_compile.formats.graph.operator_checks import Faults, are_finite, operator_faults
from strata_compile.formats.graph.operators import (
    Attend,
    Blend,
    Embed,
    Index,
    Keep,
    Linear,
    Map,
    Mix,
    ModelGraph,
    Ngrams,
    Norm,
    Operator,
    Paged,
    Receive,
    Recurrent,
    Route,
    RoutedExperts,
    Send,
    Spread,
    Value,
    Weight,
    borrows,
    inputs_of,
    outputs_of,
    rotation_of,
    weights_of,
)
from strata_compile.formats.limits import MOST_LAYERS, MOST_NAME_CHARACTERS, MOST_WIDTH
from strata_compile.formats.model import Model
from strata_compile.formats.models.bounds import printable

_MOST_OPERATORS = 1 << 15
_MOST_LIVE_VALUES = 64  # at one time. Laying out their memory takes time by the square
_MOST_PRODUCTS = 16  # of one step, whose kernel takes them all as arguments
_MOST_VOCABULARY = 500_000  # the sampler takes 12 bytes of shared memory for each 128 tokens


def check_graph(graph: ModelGraph, source: str, model: Model | None = None) -> None:
    """Given a model, the graph must also go with its experts."""
    if fault := graph_fault(graph) or (model and graph_misfit(graph, model)):
        raise InputError(f"{source}: the graph cannot be run, since {fault}.\nPlan or build it again.")


def graph_fault(graph: ModelGraph) -> str | None:
    """The first, as a clause. Each check relies on those before it."""
    checks = _sizes, _values, _layers, _weights, _rotations, _operators, _routings, _blocks, _summaries
    return next((fault for check in (*checks, _draft, _lenders, _steps) for fault in check(graph)), None)


def graph_misfit(graph: ModelGraph, model: Model) -> str | None:
    """The first way in which a sound graph does not go with a model's experts, as a clause."""
    return next(_against(graph, model), None)


def _sizes(graph: ModelGraph) -> Faults:
    counts = {"operators": graph.operators, "values": graph.widths, "rotations": graph.rotations}
    for what, entries in counts.items():
        if len(entries) > _MOST_OPERATORS:
            yield f"it has {len(entries):,} {what}, and the limit is {_MOST_OPERATORS:,}"
    if not graph.operators or not isinstance(graph.operators[0], Embed | Receive):
        yield "it does not start with an embedding"


def _values(graph: ModelGraph) -> Faults:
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
    draft = draft_of(graph)
    results = {graph.logits, *((draft.logits, draft.result) if draft else ())}
    for value, width in enumerate(graph.widths):
        if not width and value not in written:  # another host's
            continue
        if value not in written or (value not in last_read and value not in results):
            yield f"nothing reads value {value}"
        in_head = graph.operators[written[value]].layer == graph.layer_count
        most = _MOST_VOCABULARY if in_head else MOST_WIDTH
        if not 0 < width <= most:
            yield f"value {value} is {width:,} wide, and must be from 1 to {most:,}"
    changes = Counter(written.values())
    changes.subtract(last_read.values())
    if (live := max(accumulate(changes[time] for time in range(len(graph.operators))))) > _MOST_LIVE_VALUES:
        yield f"it keeps {live:,} values at once, and the limit is {_MOST_LIVE_VALUES}"


def _layers(graph: ModelGraph) -> Faults:
    if not 0 < graph.layer_count <= MOST_LAYERS:
        yield f"it has {graph.layer_count:,} layers, and must have from 1 to {MOST_LAYERS:,}"
    previous, draft = -1, draft_of(graph)
    for operator in graph.operators:
        if operator.layer not in (max(previous, 0), previous + 1):
            yield f"{_named(operator)} is out of order"
        if isinstance(operator, Embed) and previous >= 0 and not (draft and operator.layer == draft.layer):
            yield "it has a second embedding"
        if operator.layer == graph.layer_count and not isinstance(
            operator, Norm | Linear | Map | Mix | Blend | Spread | Send
        ):
            yield f"its head has a {operator.kind} operator"
        previous = operator.layer
    if sum(isinstance(each, Ngrams) for each in graph.operators) > 1:
        yield "it has a second n-gram table"


def _weights(graph: ModelGraph) -> Faults:
    by_name: dict[str, Weight] = {}
    tables = {each.table for each in graph.operators if isinstance(each, Ngrams)}  # whose rows are joined
    for weight in (weight for operator in graph.operators for weight in weights_of(operator)):
        name, type_name = printable(weight.name[:60]), printable(weight.type[:20])
        if not weight.name.isprintable() or not 0 < len(weight.name) <= MOST_NAME_CHARACTERS:
            yield f"{name!r} is no name for a weight"
        if by_name.setdefault(weight.name, weight) != weight:
            yield f"{name} has two types or shapes"
        if len(weight.shape) not in (1, 2) or min(weight.shape) < 1:
            yield f"{name} is neither a vector nor a matrix"
        if weight.type not in CODINGS:
            yield f"{name} is {type_name}, for which there are no kernels"
        block = CODINGS[weight.type].block_weights
        if (
            len(weight.shape) == 2
            and weight.shape[1] % block
            and (weight not in tables or CODINGS[weight.type].quantised)
        ):
            yield f"{name} has rows of {weight.shape[1]:,}, and kernels take {type_name} in runs of {block}"


def _rotations(graph: ModelGraph) -> Faults:
    for number, rotation in enumerate(graph.rotations):
        if not rotation.frequencies or not are_finite([*rotation.frequencies, rotation.scale]):
            yield f"rotation {number} has no frequencies, or a number that is not finite"
    used = {number for number in map(rotation_of, graph.operators) if number is not None}
    for number in sorted(used ^ set(range(len(graph.rotations)))):
        yield f"there is no rotation {number}" if number in used else f"nothing uses rotation {number}"


def _operators(graph: ModelGraph) -> Faults:
    for operator in graph.operators:
        yield from (f"{_named(operator)} {fault}" for fault in operator_faults(graph, operator))


def _routings(graph: ModelGraph) -> Faults:
    """Ids are integers, and the runtime has one set of them, with its weights, for a layer."""
    routes = {each.ids: each for each in graph.operators if isinstance(each, Route)}
    layers = set()
    for operator in graph.operators:
        floats = inputs_of(operator)
        if isinstance(operator, RoutedExperts):
            floats = operator.x, operator.weights
            if operator.ids not in routes or routes[operator.ids].layer != operator.layer:
                yield f"{_named(operator)} takes its ids from no router of that layer"
            if operator.layer in layers:
                yield f"layer {operator.layer} runs its experts twice"
            layers.add(operator.layer)
        if not routes.keys().isdisjoint(floats):
            yield f"{_named(operator)} reads a router's ids as numbers"


def _blocks(graph: ModelGraph) -> Faults:
    """An Index's result is integers too. It may serve later layers, on any host."""
    received = {each.out for each in graph.operators if isinstance(each, Receive)}
    indexes = {each.out: each for each in graph.operators if isinstance(each, Index)}
    for operator in graph.operators:
        floats = () if isinstance(operator, Send) else inputs_of(operator)
        if isinstance(operator, Attend) and operator.blocks is not None:
            floats, index = floats[:-1], indexes.get(operator.blocks)
            if operator.blocks not in received and (not index or index.block_tokens != operator.block_tokens):
                yield f"{_named(operator)} takes its blocks from no index of that size"
            if operator.sliding_window is not None and operator.summaries is None:
                yield f"{_named(operator)} has both chosen blocks and a sliding window"
        if not indexes.keys().isdisjoint(floats):
            yield f"{_named(operator)} reads an index's blocks as numbers"


def _summaries(graph: ModelGraph) -> Faults:
    """A Keep's result stands for its cache, which one Attend reads."""
    keeps = {each.out: each for each in graph.operators if isinstance(each, Keep)}
    readers = Counter(value for each in graph.operators for value in inputs_of(each))
    for attend in (each for each in graph.operators if isinstance(each, Attend)):
        if attend.summaries is not None:
            keep = keeps.pop(attend.summaries, None)
            alike = ("layer", "head_dim", "block_tokens", "kv_type")
            if (
                not keep
                or readers[keep.out] > 1
                or any(getattr(keep, n) != getattr(attend, n) for n in alike)
            ):
                yield f"{_named(attend)} takes its summaries from no cache of its own layer and form"
    yield from (f"{_named(keep)} serves no attention" for keep in keeps.values())


def _draft(graph: ModelGraph) -> Faults:
    """Drafting starts just after the Draft, so from there on nothing may need the other layers' values."""
    if not (draft := draft_of(graph)):
        return
    place = graph.operators.index(draft)
    end = next((n + 1 for n, each in enumerate(graph.operators) if each.out == draft.logits), 0)
    own, made = graph.operators[place + 1 : end], {draft.out}
    for operator in own:
        if not made.issuperset(inputs_of(operator)) or isinstance(operator, Recurrent | Ngrams):
            yield f"{_named(operator)} cannot be part of a draft"
        made.update(outputs_of(operator))
    has_head = bool(own) and own[-1].layer > draft.layer
    result = next((each for each in own if each.out == draft.result), None)
    if not (result and result.layer == draft.layer == graph.layer_count - 1 > 0 and has_head):
        yield "its draft layer is not the last, or does not lead to a head of its own"
    if (graph.widths[draft.result], graph.widths[draft.logits]) != (graph.widths[draft.x], graph.vocabulary):
        yield "its draft layer's results have other widths than the model's"
    if not any(isinstance(each, Paged) for each in own) or sum(isinstance(each, Embed) for each in own) != 1:
        yield "its draft layer lacks an embedding or attention"
    trunk = without_draft(graph)
    if len(trunk.operators) != sum(each.layer < draft.layer for each in graph.operators) + len(
        graph.operators[end:]
    ):
        yield "its draft layer's values are mixed with the others"
    yield from _values(trunk)


def _lenders(graph: ModelGraph) -> Faults:
    """A borrower is its lender with other queries. Drafts stay in place, so none may be cached beside it."""
    attends = {each.out: each for each in graph.operators if isinstance(each, Attend)}
    draft = draft_of(graph)
    for each in attends.values():
        if each.lender is None:
            continue
        own = [other for other in graph.operators if other.layer == each.layer and isinstance(other, Paged)]
        if not draft or each.layer != draft.layer or not all(map(borrows, own)):
            yield f"{_named(each)} borrows a cache, and is not in a draft layer that only borrows"
        lender, alike = attends.get(each.lender), ("kv_heads", "head_dim", "sliding_window", "kv_type")
        if not lender or borrows(lender) or any(getattr(lender, n) != getattr(each, n) for n in alike):
            yield f"{_named(each)} borrows from no cache of its own form"
        elif any(n.value is None or n.blocks is not None for n in (each, lender)) or each.gate is not None:
            yield f"{_named(each)} borrows a cache, and is latent, sparse or gated"


def _steps(graph: ModelGraph) -> Faults:
    try:
        steps = fuse(graph)
    except InputError as error:
        yield str(error)[0].lower() + str(error)[1:].rstrip(".")
        return
    ready: set[Value] = set()
    for step in steps:
        if not reads(step) <= ready:
            yield f"layer {step.layer} has its operators in an order that no kernels serve"
        whole_rows = [step.links[0].out] if isinstance(step, Chain) and step.has_norm else []
        whole_rows += [step.x] if isinstance(step, Projection) else []
        if any(graph.widths[each] % PART_WEIGHTS for each in whole_rows):
            yield f"layer {step.layer} has a norm over rows that are no multiple of {PART_WEIGHTS}"
        if isinstance(step, Projection) and len(step.products) > _MOST_PRODUCTS:
            yield f"layer {step.layer} has more than {_MOST_PRODUCTS} matrices on one input"
        if not are_finite(_scales(step)):
            yield f"layer {step.layer} has scales whose product is not finite"
        ready.update(writes(step))
    if graph.logits not in ready or len({step.layer for step in steps}) != graph.layer_count + 1:
        yield "it has a layer that makes nothing of its own"


def _scales(step: Step) -> list[float]:
    if isinstance(step, Projection):
        return [each.scale for each in (*step.products, step.choice) if each]
    return [step.scale] if isinstance(step, Lookup) else []


def _against(graph: ModelGraph, model: Model) -> Faults:
    if graph.layer_count != model.layer_count:
        yield f"it has {graph.layer_count} layers, and the model {model.layer_count}"
    if (draft_of(graph) is None) != (model.draft is None):
        yield "only one of it and the model has a draft layer"
    experts = [each for each in graph.operators if isinstance(each, RoutedExperts)]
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


def _named(operator: Operator) -> str:
    return f"the {operator.kind} operator of layer {operator.layer}"
