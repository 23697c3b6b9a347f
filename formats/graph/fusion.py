"""Joins a graph's operators into *steps*, each of which is one kernel for one token. The rules are fixed:

- Linears that share an input are one step, with the norm before them and the router's choice after them.
  Large ones stay apart from a router.
- A scale, and then a sum with an earlier value, join the embedding, Linear or experts before them.
- A gated SiLU or GELU, with its limits and a sigmoid that weighs its whole row, joins the Linears after them.
- The norms and rotations of queries and keys join attention, as does the Keep of its summaries.
- A Spread joins the Mix or Blend after it.
- Maps and whole rows' norms that are left over, and follow one another, are one step.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod
from typing import TypeGuard, TypeVar

from strata_compile.formats.errors import InputError
from strata_compile.formats.graph.operators import (
    Attend,
    Blend,
    Centre,
    Compress,
    Delta,
    Draft,
    Embed,
    Function,
    Index,
    Join,
    Keep,
    Linear,
    Map,
    Mix,
    ModelGraph,
    Ngrams,
    Norm,
    Operator,
    Pair,
    Recall,
    Receive,
    Rope,
    Rotation,
    Route,
    RoutedExperts,
    Scan,
    Send,
    Spread,
    Value,
    Weight,
    inputs_of,
    outputs_of,
)

_O = TypeVar("_O", bound=Operator)
_MOST_LINKS = 8  # of a Chain, which keeps all their rows in registers
# More would keep the misses waiting for longer than a launch takes, and a window would need three kernels.
_MOST_WEIGHTS_WITH_ROUTER = 5 << 20


@dataclass(frozen=True)
class Lookup:
    layer: int
    out: Value
    table: Weight
    scale: float


@dataclass(frozen=True)
class Product:
    """out = addend + scale × (weight · input + bias)"""

    out: Value
    weight: Weight
    bias: Weight | None
    scale: float
    addend: Value | None


@dataclass(frozen=True)
class RouterStep:
    """A Route, whose weights are also scaled."""

    route: Route
    scale: float = 1.0


@dataclass(frozen=True)
class Gating:
    """A projection's input is function(x) × up × sigmoid(share), where `share` has a width of 1."""

    function: Function
    up: Value
    share: Value | None
    limit: float | None = None  # of x, and of up on both sides


@dataclass(frozen=True)
class Projection:
    layer: int
    x: Value
    norm: Norm | None
    normed: Value | None  # where others need the norm's result too
    products: tuple[Product, ...]
    choice: RouterStep | None  # from the logits that the first product makes
    gating: Gating | None = None  # never with a norm
    runs: int = 1  # as a Linear has them. With more, it has one product, and nothing before it


@dataclass(frozen=True)
class Heads:
    """Queries or keys as they are projected, and the norm of each head."""

    x: Value
    norm: Norm | None


@dataclass(frozen=True)
class AttentionStep:
    layer: int
    attend: Attend
    queries: Heads
    keys: Heads
    rotation: Rotation | None  # of both, after their norms, or else of the turned heads
    turned: tuple[Value, Value] | None = None  # as they are projected
    keep: Keep | None = None


@dataclass(frozen=True)
class Mixture:
    """out = addend + the routed experts"""

    layer: int
    out: Value
    x: Value
    ids: Value
    weights: Value
    addend: Value | None


@dataclass(frozen=True)
class Connection:
    layer: int
    mix: Mix
    spread: Spread | None  # which makes its streams


@dataclass(frozen=True)
class Blending:
    layer: int
    mix: Blend
    spread: Spread | None


@dataclass(frozen=True)
class Chain:
    """Operators on rows of one width."""

    layer: int
    links: tuple[Map | Norm, ...]
    stored: tuple[Value, ...]  # those of their results that are needed after it

    @property
    def inputs(self) -> list[Value]:
        made = {link.out for link in self.links}
        return list(dict.fromkeys(x for link in self.links for x in inputs_of(link) if x not in made))

    @property
    def has_norm(self) -> bool:
        return any(isinstance(link, Norm) for link in self.links)


Unfused = (
    Ngrams | Compress | Index | Delta | Scan | Spread | Recall | Draft | Pair | Centre | Join | Receive | Send
)
Step = Lookup | Projection | AttentionStep | Mixture | Connection | Blending | Chain | Unfused


def reads(step: Step) -> set[Value]:
    values: list[Value | None]
    match step:
        case Lookup():
            values = []
        case Projection():
            values = [step.x, *(product.addend for product in step.products)]
            values += [step.gating.up, step.gating.share] if step.gating else []
        case AttentionStep() if step.attend.lender is not None:
            values = [step.queries.x]
        case AttentionStep():
            values = [step.queries.x, step.keys.x, step.attend.value, step.attend.gate, step.attend.blocks]
            values += [*(step.turned or ()), step.keep.x if step.keep else None]
        case Mixture():
            values = [step.x, step.ids, step.weights, step.addend]
        case Connection() | Blending():
            values = [*inputs_of(step.spread or step.mix)]
        case Chain():
            values = [*step.inputs]
        case _:
            values = [*inputs_of(step)]
    return {value for value in values if value is not None}


def writes(step: Step) -> list[Value]:
    match step:
        case Projection():
            chosen = [step.choice.route.ids, step.choice.route.out] if step.choice else []
            normed = [] if step.normed is None else [step.normed]
            return [*normed, *(product.out for product in step.products), *chosen]
        case AttentionStep():
            return [step.attend.out]
        case Connection() | Blending():
            return [*([step.spread.out] if step.spread else []), *outputs_of(step.mix)]
        case Chain():
            return list(step.stored)
        case _:
            return [step.out]


def beside_experts(steps: Sequence[Step]) -> dict[int, range]:
    """By the place of a Mixture, the steps just before it that make nothing but its addend, as a shared
    expert's do. They may run while it waits for its misses."""
    found = {}
    for place, step in enumerate(steps):
        if isinstance(step, Mixture):
            needed, first = {step.x, step.ids, step.weights}, place
            while steps[first - 1].layer == step.layer and needed.isdisjoint(writes(steps[first - 1])):
                first -= 1
            found[place] = range(first, place)
    return found


@lru_cache(maxsize=4)
def fuse(graph: ModelGraph) -> tuple[Step, ...]:
    return _Fusion(graph).steps()


def _takes_whole_rows(operator: Operator) -> TypeGuard[Linear]:
    return isinstance(operator, Linear) and operator.runs == 1


class _Fusion:
    def __init__(self, graph: ModelGraph) -> None:
        self._graph = graph
        self._writer = {value: each for each in graph.operators for value in outputs_of(each)}
        self._readers: dict[Value, list[Operator]] = defaultdict(list)
        for operator in graph.operators:
            for value in inputs_of(operator):
                self._readers[value].append(operator)
        self._joined: set[Value] = set()  # the outputs of operators that are part of another's step
        self._ready: set[Value] = set()
        self._steps: list[Step] = []
        self._gated: dict[Value, tuple[Value, Gating]] = {}  # by the input of Linears

    def steps(self) -> tuple[Step, ...]:
        attention = {
            each.out: self._attention(each) for each in self._graph.operators if isinstance(each, Attend)
        }
        for operator in self._graph.operators:
            if _takes_whole_rows(operator) and len(self._readers[operator.x]) == 1:
                self._join_gating(operator)
        for place, operator in enumerate(self._graph.operators):
            if operator.out not in self._joined:
                self._steps.append(attention.get(operator.out) or self._chain(place) or self._step(operator))
                self._ready.update(writes(self._steps[-1]))
        return tuple(self._steps)

    def _step(self, operator: Operator) -> Step:
        match operator:
            case Embed():
                out, scale = self._scaled(operator.out)
                return Lookup(operator.layer, out, operator.table, scale)
            case Norm() if operator.weight.shape[0] == self._graph.widths[operator.x]:
                return self._projection(operator.layer, operator.out, operator)
            case Linear() if operator.runs > 1:
                product = Product(operator.out, operator.weight, operator.bias, 1.0, None)
                return Projection(
                    operator.layer, operator.x, None, None, (product,), None, runs=operator.runs
                )
            case Linear() if operator.x in self._gated:
                x, gating = self._gated[operator.x]
                return replace(self._projection(operator.layer, operator.x, None), x=x, gating=gating)
            case Linear():
                return self._projection(operator.layer, operator.x, None)
            case RoutedExperts():
                return self._mixture(operator)
            case Mix():
                return Connection(operator.layer, operator, self._spread_into(operator))
            case Blend():
                spread = self._spread_into(operator) if operator.matrix else None
                return Blending(operator.layer, operator, spread)
        if isinstance(operator, Unfused):
            return operator
        raise InputError(f"Layer {operator.layer} has a {operator.kind} in a place that no kernel serves.")

    def _chain(self, place: int) -> Chain | None:
        graph, links = self._graph, list[Map | Norm]()
        layer, width = graph.operators[place].layer, graph.widths[graph.operators[place].out]
        for each in graph.operators[place : place + _MOST_LINKS]:
            if each.out in self._joined or (each.layer, graph.widths[each.out]) != (layer, width):
                break
            projected = any(_takes_whole_rows(own) and own.layer == layer for own in self._readers[each.out])
            if not (
                isinstance(each, Map)
                or (isinstance(each, Norm) and each.weight.shape[0] == width and not projected)
            ):
                break
            links.append(each)
        self._joined.update(link.out for link in links)
        stored = (
            link.out
            for link in links
            if link is links[-1] or any(each not in links for each in self._readers[link.out])
        )
        return Chain(layer, tuple(links), tuple(stored)) if links else None

    def _spread_into(self, mix: Mix | Blend) -> Spread | None:
        last = self._steps[-1]
        if not isinstance(last, Spread) or (last.layer, last.out) != (mix.layer, mix.x):
            return None
        del self._steps[-1]
        return last

    def _attention(self, attend: Attend) -> AttentionStep:
        if attend.lender is not None:
            return self._borrowing(attend)
        (query, key), rotation = attend.turned or (attend.query, attend.key), None
        of_query, of_key = self._only_writer(query, Rope), self._only_writer(key, Rope)
        alike = of_query and of_key and of_query.rotation == of_key.rotation
        if (
            of_query
            and of_key
            and alike
            and of_query.head_dim == of_key.head_dim == (attend.turned_dim or attend.head_dim)
        ):
            self._joined |= {query, key}
            query, key, rotation = of_query.x, of_key.x, self._graph.rotations[of_query.rotation]
        if attend.turned:
            queries, keys = Heads(attend.query, None), self._heads(attend, attend.key)
            return AttentionStep(attend.layer, attend, queries, keys, rotation, (query, key))
        if keep := None if attend.summaries is None else self._only_writer(attend.summaries, Keep):
            self._joined.add(keep.out)
        queries, keys = self._heads(attend, query), self._heads(attend, key)
        return AttentionStep(attend.layer, attend, queries, keys, rotation, keep=keep)

    def _borrowing(self, attend: Attend) -> AttentionStep:
        rope = self._only_writer(attend.query, Rope)
        if not rope or rope.head_dim != attend.head_dim:
            raise InputError(f"Layer {attend.layer} borrows a cache for queries that it does not turn.")
        self._joined.add(rope.out)
        queries, rotation = self._heads(attend, rope.x), self._graph.rotations[rope.rotation]
        return AttentionStep(attend.layer, attend, queries, Heads(queries.x, None), rotation)

    def _heads(self, attend: Attend, x: Value) -> Heads:
        norm = self._only_writer(x, Norm)
        if not norm or norm.weight.shape[0] != attend.head_dim:
            return Heads(x, None)
        self._joined.add(x)
        return Heads(norm.x, norm)

    def _join_gating(self, linear: Linear) -> None:
        def made_by(function: str, value: Value) -> Map | None:
            writer = self._only_writer(value, Map)
            return writer if writer and writer.function == function and writer.layer == linear.layer else None

        product, share, parts = made_by("multiply", linear.x), None, [linear.x]
        if product and self._graph.widths[product.inputs[1]] == 1:
            if not (sigmoid := made_by("sigmoid", product.inputs[1])):
                return
            share, parts = sigmoid.inputs[0], [linear.x, *product.inputs]
            product = made_by("multiply", product.inputs[0])
        if (
            product
            and self._graph.widths[product.inputs[1]] > 1
            and (active := made_by("silu", product.inputs[0]) or made_by("gelu", product.inputs[0]))
        ):
            self._joined.update([*parts, active.out])
            x, up, limit = active.inputs[0], product.inputs[1], None
            of_x, of_up = made_by("limit", x), made_by("clamp", up)
            if of_x and of_up and of_x.constant == of_up.constant:
                self._joined |= {x, up}
                x, up, limit = of_x.inputs[0], of_up.inputs[0], of_x.constant
            self._gated[linear.x] = x, Gating(active.function, up, share, limit)

    def _projection(self, layer: int, x: Value, norm: Norm | None) -> Projection:
        waiting = (each for each in self._readers[x] if each.layer == layer and each.out not in self._joined)
        linears = [each for each in waiting if _takes_whole_rows(each)]
        results = ((each, self._scales(each.out)) for each in linears)
        routers = [
            (each, route)
            for each, scales in results
            if (route := self._only_reader([each, *scales][-1].out, Route))
        ]
        choice = None
        if routers:
            router, route = routers[0]
            is_small = sum(prod(each.weight.shape) for each in linears) <= _MOST_WEIGHTS_WITH_ROUTER
            others = [each for each in linears if each is not router] if is_small else []
            linears, choice = [router, *others], RouterStep(route)
            self._joined.add(route.out)
        products = []
        for linear in linears:
            self._joined.add(linear.out)
            out, scale = self._scaled(linear.out)
            out, addend = self._summed(out)
            products.append(Product(out, linear.weight, linear.bias, scale, addend))
        normed = x if norm and len(self._readers[x]) > len(linears) else None
        return Projection(layer, norm.x if norm else x, norm, normed, tuple(products), choice)

    def _mixture(self, experts: RoutedExperts) -> Mixture:
        out = experts.out
        for place, step in enumerate(self._steps):
            if not isinstance(step, Projection) or not (choice := step.choice):
                continue
            if choice.route.out == experts.weights and len(self._readers[experts.weights]) == 1:
                out, scale = self._scaled(out)  # it goes into the weights
                self._steps[place] = replace(step, choice=replace(choice, scale=scale))
        out, addend = self._summed(out)
        return Mixture(experts.layer, out, experts.x, experts.ids, experts.weights, addend)

    def _scaled(self, value: Value) -> tuple[Value, float]:
        scales = self._scales(value)
        self._joined.update(each.out for each in scales)
        return scales[-1].out if scales else value, prod((each.constant for each in scales), start=1.0)

    def _scales(self, value: Value) -> list[Map]:
        """By constants, one after the other."""
        scales = []
        while (each := self._only_reader(value, Map)) and each.function == "scale" and not each.factor:
            scales.append(each)
            value = each.out
        return scales

    def _summed(self, value: Value) -> tuple[Value, Value | None]:
        following = self._only_reader(value, Map)
        if not following or following.function != "add":
            return value, None
        (other,) = (each for each in following.inputs if each != value)
        if other not in self._ready:
            return value, None
        self._joined.add(following.out)
        return following.out, other

    def _only_reader(self, value: Value, kind: type[_O]) -> _O | None:
        """Within one layer, since cards may part between layers."""
        readers = self._readers[value]
        first = readers[0] if len(readers) == 1 else None
        if isinstance(first, kind) and first.layer == self._writer[value].layer:
            return first
        return None

    def _only_writer(self, value: Value, kind: type[_O]) -> _O | None:
        """The operator that writes a value which has one reader."""
        writer = self._writer[value]
        return writer if isinstance(writer, kind) and len(self._readers[value]) == 1 else None
