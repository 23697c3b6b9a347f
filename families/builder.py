"""What a family writes its graph with. A call adds one operator, and takes its weights by name and shape."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import add
from typing import Literal

from strata_compile.families.keys import Keys
from strata_compile.families.tensors import NGRAM_TABLE, Parts, Tensors
from strata_compile.formats.graph import operators as op

Gating = Literal["silu", "sigmoid"]
AttentionGating = Literal["sigmoid", "softplus"]
_Part = Callable[["Layer", "Node"], "Node"]

_TABLE, _HEAD = "token_embd.weight", "output.weight"
SOFTMAX, SIGMOID, ROOT_SOFTPLUS = 1, 2, 4  # as a GGUF numbers the routers' functions


@dataclass(frozen=True)
class Node:
    """A value, with arithmetic that adds operators."""

    builder: "Builder"
    value: op.Value
    width: int

    def __add__(self, other: "Node") -> "Node":
        return self.map("add", other)

    def __mul__(self, other: "Node | float") -> "Node":
        if isinstance(other, Node):
            return self.map("multiply", other)
        return self if other == 1 else self.map("scale", constant=other)

    def map(self, function: op.Function, *others: "Node", constant: float = 1.0) -> "Node":
        inputs = tuple(each.value for each in (self, *others))
        return self.builder.add(
            partial(op.Map, function=function, inputs=inputs, constant=constant), self.width
        )


@dataclass(frozen=True)
class Routing:
    ids: Node
    weights: Node


@dataclass(frozen=True)
class Mixed:
    """A block's input, with the streams that it was mixed from and their shares in the block's result."""

    row: Node
    streams: Node
    shares: Node | None


@dataclass(frozen=True)
class Chosen:
    """The blocks that each row attends to."""

    blocks: Node
    block_tokens: int


class Builder:
    def __init__(self, keys: Keys, tensors: Tensors, draft: tuple[Keys, Tensors] | None = None) -> None:
        """`draft` is for the MTP layer, which may come from another file."""
        self.keys, self.tensors, self._draft = keys, tensors, draft
        self._widths: list[int] = []
        self._rotations: dict[op.Rotation, int] = {}
        self._operators: list[op.Operator] = []
        self._layer = 0

    def embed(self) -> Node:
        vocabulary = self.keys.count("embedding_rows", self.tensors.rows(_TABLE))
        table = self.tensors.take(_TABLE, vocabulary, self.keys.hidden)
        return self.add(partial(op.Embed, table=table), self.keys.hidden)

    def layers(self) -> Iterator["Layer"]:
        """What is added after the last of them belongs to the head."""
        for index in range(self.keys.layer_count):
            yield Layer(self, index)
            self._layer = index + 1

    def norm(self, x: Node, name: str, width: int | None = None) -> Node:
        """Over each run of `width` numbers, or else over all."""
        return self.norm_by(x, self.tensors.take(f"{name}.weight", width or x.width))

    def norm_by(self, x: Node, weight: op.Weight) -> Node:
        return self.add(partial(op.Norm, x=x.value, weight=weight, epsilon=self.keys.epsilon), x.width)

    def linear(self, x: Node, name: str, rows: int, *, bias: bool = False) -> Node:
        weight = self.tensors.take(f"{name}.weight", rows, x.width)
        added = self.tensors.take(f"{name}.bias", rows) if bias else None
        return self.add(partial(op.Linear, x=x.value, weight=weight, bias=added), rows)

    def rope(self, x: Node, head_dim: int, rotation: op.Rotation) -> Node:
        rope = partial(op.Rope, x=x.value, head_dim=head_dim, rotation=self.number_of(rotation))
        return self.add(rope, x.width)

    def ngrams(self) -> Node:
        keys, heads = self.keys, self.keys.ngram_heads
        sizes = keys.integers("ple.head_vocab_sizes", heads, least=1)
        offsets = keys.integers("ple.head_offsets", heads)
        (boundary,) = keys.integers("ple.eos_token_id", 1)
        if boundary >= self.tensors.rows(_TABLE):
            raise keys.wrong("ple.eos_token_id", "one of the model's tokens")
        columns = keys.count("embedding_length_per_layer_input", *self.tensors.shape(NGRAM_TABLE)[-1:])
        ngrams = partial(
            op.Ngrams,
            table=self.tensors.take_table(NGRAM_TABLE, max(map(add, offsets, sizes)), columns),
            multipliers=keys.integers("ple.layer_multipliers", keys.count("ple.ngram_size")),
            sizes=sizes,
            offsets=offsets,
            boundary=boundary,
        )
        return self.add(ngrams, heads * columns)

    def mix(self, x: Node, name: str, *, shared_out: bool = False) -> Mixed:
        """With `shared_out`, a block's result will go back into the streams."""
        take, streams, rank = (
            self.tensors.take,
            self.keys.streams,
            self.keys.count("hyper_connection.low_rank"),
        )
        shares = self.new_value(streams) if shared_out else None
        mix = partial(
            op.Mix,
            x=x.value,
            norm=self.streams_norm(f"{name}_norm"),
            epsilon=self.keys.epsilon,
            down=take(f"{name}_down.weight", rank, x.width),
            up=take(f"{name}_up.weight", x.width, rank),
            inject=take(f"{name}_inject.weight", streams, x.width, flat=True) if shares else None,
            shares=shares.value if shares else None,
        )
        return Mixed(self.add(mix, self.keys.hidden), x, shares)

    def spread(self, y: Node, mixed: Mixed | None) -> Node:
        """The streams after the block that made y from `mixed`. Without that, they start as y."""
        into = (mixed.streams.value, mixed.shares.value) if mixed and mixed.shares else (None, None)
        spread = partial(op.Spread, y=y.value, streams=into[0], shares=into[1])
        return self.add(spread, self.keys.streams * y.width)

    def head(self, x: Node) -> Node:
        """A model without an output matrix may be tied: its embedding then serves as one."""
        tied = _HEAD not in self.tensors and self.keys.flag("tied", True)
        return self.linear(x, (_TABLE if tied else _HEAD).removesuffix(".weight"), self.tensors.rows(_TABLE))

    def draft(self, hidden: Callable[[], Node], block: _Part, head: _Part, *, one_norm: bool = False) -> None:
        """Adds the MTP layer, if there is one, once the model's own head is there.

        Its input joins each token with the model's `hidden` row of the token before. `block` makes its own
        hidden row from that, and `head` the input of the output matrix. With `one_norm`, all streams share
        the weights of their norm.
        """
        last = self._operators[-1]

        def logits(layer: Layer, result: Node) -> Node:
            assert isinstance(last, op.Linear)
            output = layer.weight_or("nextn.shared_head_head", last.weight)
            return self.add(partial(op.Linear, x=head(layer, result).value, weight=output), output.shape[0])

        def paired_block(layer: Layer, embedded: Node, previous: Node) -> tuple[Node, Node]:
            result = block(layer, layer.paired(embedded, previous, one_norm=one_norm))
            return result, result

        self.draft_by(hidden, paired_block, logits)

    def draft_by(
        self,
        hidden: Callable[[], Node],
        body: Callable[["Layer", Node, Node], tuple[Node, Node]],
        head: _Part,
    ) -> None:
        """As `draft`. From the embedding and the row before, `body` makes its own hidden row and the input of
        `head`, which makes the logits."""
        if not self._draft:
            return
        first, index = self._operators[0], self._layer
        assert isinstance(first, op.Embed)
        models_head = [replace(each, layer=index + 1) for each in self._operators if each.layer == index]
        del self._operators[-len(models_head) :]
        x, layer = hidden(), Layer(self, index)
        place = len(self._operators)
        previous, (self.keys, self.tensors) = self.new_value(x.width), self._draft
        table = layer.weight_or("nextn.embed_tokens", first.table)
        result, row = body(layer, self.add(partial(op.Embed, table=table), table.shape[1]), previous)
        self._layer += 1
        logits = head(layer, row)
        self._operators.insert(place, op.Draft(index, previous.value, x.value, result.value, logits.value))
        self._operators += models_head

    def last_attention(self, *, sliding: bool) -> op.Attend | None:
        """Of those with a cache of their own."""
        attends = (each for each in reversed(self._operators) if isinstance(each, op.Attend))
        return next(
            (each for each in attends if bool(each.sliding_window) == sliding and each.lender is None), None
        )

    def add(self, operator: Callable[[int, op.Value], op.Operator], width: int) -> Node:
        """`operator` is given its layer and its result."""
        out = self.new_value(width)
        self._operators.append(operator(self._layer, out.value))
        return out

    def streams_norm(self, name: str) -> op.Weight:
        """A file has it as one vector, or with a row for each stream."""
        name, by_stream = f"{name}.weight", (self.keys.streams, self.keys.hidden)
        shape = by_stream if self.tensors.shape(name) == by_stream else (math.prod(by_stream),)
        return self.tensors.take(name, *shape, flat=True)

    def number_of(self, rotation: op.Rotation) -> int:
        return self._rotations.setdefault(rotation, len(self._rotations))

    def new_value(self, width: int) -> Node:
        self._widths.append(width)
        return Node(self, len(self._widths) - 1, width)

    def graph(self) -> op.ModelGraph:
        return op.ModelGraph(tuple(self._widths), tuple(self._rotations), tuple(self._operators))


@dataclass(frozen=True)
class Layer:
    """Its names leave out `blk.N.`."""

    builder: Builder
    index: int

    @property
    def keys(self) -> Keys:
        return self.builder.keys.of_layer(self.index)

    def has(self, name: str) -> bool:
        return self.named(f"{name}.weight") in self.builder.tensors

    def rows(self, name: str) -> int:
        """Of one of its matrices, or zero if it lacks that."""
        return self.builder.tensors.rows(self.named(f"{name}.weight")) if self.has(name) else 0

    def norm(self, x: Node, name: str, width: int | None = None) -> Node:
        return self.builder.norm(x, self.named(name), width)

    def vector(self, name: str, *shape: int) -> op.Weight:
        return self.builder.tensors.take(self.named(name), *shape, flat=True)

    def scale(self, x: Node, name: str) -> Node:
        """By a tensor of one number."""
        scale = partial(op.Map, function="scale", inputs=(x.value,), factor=self.vector(f"{name}.weight", 1))
        return self.builder.add(scale, x.width)

    def linear(self, x: Node, name: str, rows: int, *, bias: bool = False) -> Node:
        return self.builder.linear(x, self.named(name), rows, bias=bias)

    def linear_runs(self, x: Node, name: str, runs: int, rows: int, *, transposed: bool = False) -> Node:
        """Each run of x goes through a matrix of its own, with so many rows."""
        tensors = self.builder.tensors
        take = tensors.take_transposed if transposed else tensors.take_runs
        weight = take(self.named(f"{name}.weight"), runs, rows, x.width // runs)
        return self.builder.add(partial(op.Linear, x=x.value, weight=weight, runs=runs), runs * rows)

    def linears(self, x: Node, rows: Mapping[str, int], *, merged: str, bias: bool = False) -> list[Node]:
        """A file may hold these in one tensor, `merged`."""
        self.split(merged, rows, x.width, bias=bias, if_merged=True)
        return [self.linear(x, name, count, bias=bias) for name, count in rows.items()]

    def split(
        self,
        name: str,
        parts: Parts,
        columns: int,
        *,
        groups: int = 1,
        bias: bool = False,
        if_merged: bool = False,
    ) -> None:
        """As `Tensors.split`, for a matrix and its bias. With `if_merged`, a file may have them apart."""
        tensors = self.builder.tensors
        for suffix in (".weight", ".bias") if bias else (".weight",):
            whole = self.named(f"{name}{suffix}")
            named = {self.named(f"{part}{suffix}"): rows for part, rows in parts.items()}
            if not if_merged or tensors.is_merged(whole, named):
                tensors.split(whole, named, *([columns] if suffix == ".weight" else []), groups=groups)

    def weight_or(self, name: str, usual: op.Weight) -> op.Weight:
        """The layer's own, if it has one in place of the model's."""
        tensors, name = self.builder.tensors, self.named(f"{name}.weight")
        return tensors.take(name, *usual.shape) if name in tensors else usual

    def paired(self, embedded: Node, hidden: Node, *, one_norm: bool) -> Node:
        """An MTP layer's input. Each stream of `hidden` goes through one matrix, beside the embedding."""
        builder, streams = self.builder, hidden.width // embedded.width
        name = self.named("nextn.hnorm")
        if streams == 1:
            norm = self.vector("nextn.hnorm.weight", hidden.width)
        elif one_norm:
            norm = builder.tensors.take_joined(f"{name}.weight", [f"{name}.weight"] * streams, embedded.width)
        else:
            norm = builder.streams_norm(name)
        pair = partial(
            op.Pair,
            embedded=embedded.value,
            hidden=hidden.value,
            embedded_norm=builder.tensors.take(self.named("nextn.enorm.weight"), embedded.width),
            hidden_norm=norm,
            epsilon=builder.keys.epsilon,
        )
        pairs = (builder.add(partial(pair, stream=n), 2 * embedded.width) for n in range(streams))
        first, *others = (self.linear(each, "nextn.eh_proj", embedded.width) for each in pairs)
        parts = tuple(each.value for each in (first, *others))
        return builder.add(partial(op.Join, parts=parts), hidden.width) if others else first

    def mix(self, x: Node, name: str, *, shared_out: bool = True) -> Mixed:
        if not shared_out:
            return self.builder.mix(x, self.named(name))
        keys = self.builder.keys
        rows = {f"{name}_down": keys.count("hyper_connection.low_rank"), f"{name}_inject": keys.streams}
        self.split(f"{name}_down_inject", rows, x.width, if_merged=True)
        return self.builder.mix(x, self.named(name), shared_out=True)

    def recall(self, x: Node, key: Node, value: Node) -> Node:
        builder, keys = self.builder, self.builder.keys
        taps = self.named("ple_conv1d.weight"), x.width, keys.count("ple.conv_kernel")
        recall = partial(
            op.Recall,
            x=x.value,
            key=key.value,
            value=value.value,
            query_norm=builder.streams_norm(self.named("ple_norm_query")),
            key_norm=builder.streams_norm(self.named("ple_norm_key")),
            value_norm=builder.streams_norm(self.named("ple_norm_conv")),
            taps=builder.tensors.take(*taps, flat=True),
            dilation=keys.count("ple.ngram_size"),
            epsilon=keys.epsilon,
        )
        return builder.add(recall, x.width)

    def choose(self, query: Node, key: Node, rotation: op.Rotation, count: int, block_tokens: int) -> Chosen:
        builder = self.builder
        index = partial(
            op.Index,
            query=query.value,
            key=key.value,
            query_norm=builder.tensors.take(self.named("indexer.q_norm.weight"), key.width),
            key_norm=builder.tensors.take(self.named("indexer.k_norm.weight"), key.width),
            epsilon=builder.keys.epsilon,
            rotation=builder.number_of(rotation),
            heads=query.width // key.width,
            head_dim=key.width,
            block_tokens=block_tokens,
        )
        return Chosen(builder.add(index, count), block_tokens)

    def pass_over(self, prefix: str) -> None:
        self.builder.tensors.pass_over(self.named(prefix))

    def attend(
        self,
        q: Node,
        k: Node,
        v: Node,
        gate: Node | None = None,
        *,
        scale: float,
        sliding_window: int | None,
        sinks: bool,
        chosen: Chosen | None,
        gating: AttentionGating,
        normed_values: bool,
    ) -> Node:
        keys, tensors = self.keys, self.builder.tensors
        attend = partial(
            op.Attend,
            query=q.value,
            key=k.value,
            value=v.value,
            heads=keys.heads,
            kv_heads=keys.kv_heads,
            head_dim=keys.head_dim,
            scale=scale,
            sliding_window=sliding_window,
            sinks=tensors.take(self.named("attn_sinks.weight"), keys.heads) if sinks else None,
            gate=gate.value if gate else None,
            blocks=chosen.blocks.value if chosen else None,
            block_tokens=chosen.block_tokens if chosen else 1,
            gating=gating,
            value_epsilon=keys.epsilon if normed_values else None,
        )
        return self.builder.add(attend, q.width)

    def attend_latent(
        self, q: Node, latent: Node, turned: Sequence[Node], chosen: Chosen | None, *, scale: float
    ) -> Node:
        """`turned` has those queries and keys, if there are any."""
        attend = partial(
            op.Attend,
            query=q.value,
            key=latent.value,
            value=None,
            heads=q.width // latent.width,
            kv_heads=1,
            head_dim=latent.width,
            scale=scale,
            blocks=chosen.blocks.value if chosen else None,
            block_tokens=chosen.block_tokens if chosen else 1,
            turned=(turned[0].value, turned[1].value) if turned else None,
        )
        return self.builder.add(attend, q.width)

    def delta(self, mixed: Node, gate: Node, alpha: Node, beta: Node, *, tiled: bool, gating: Gating) -> Node:
        keys, take = self.builder.keys, self.builder.tensors.take
        key_heads, value_heads, head_dim = keys.delta_heads
        delta = partial(
            op.Delta,
            mixed=mixed.value,
            gate=gate.value,
            alpha=alpha.value,
            beta=beta.value,
            taps=take(self.named("ssm_conv1d.weight"), mixed.width, keys.count("ssm.conv_kernel"), flat=True),
            rate=take(self.named("ssm_a"), value_heads),
            alpha_bias=take(self.named("ssm_dt.bias"), value_heads),
            norm=take(self.named("ssm_norm.weight"), head_dim),
            epsilon=keys.epsilon,
            key_heads=key_heads,
            value_heads=value_heads,
            head_dim=head_dim,
            tiled=tiled,
            gating=gating,
        )
        return self.builder.add(delta, gate.width)

    def scan(self, mixed: Node, gate: Node, step: Node, groups: int, state_dim: int) -> Node:
        keys, take = self.builder.keys, self.builder.tensors.take
        norm = self.named("ssm_norm.weight")
        by_group = (groups, gate.width // groups) if keys.from_gguf else (gate.width,)
        scan = partial(
            op.Scan,
            mixed=mixed.value,
            gate=gate.value,
            step=step.value,
            taps=take(self.named("ssm_conv1d.weight"), mixed.width, keys.count("ssm.conv_kernel"), flat=True),
            tap_bias=self.vector("ssm_conv1d.bias", mixed.width),
            rate=self.vector("ssm_a", step.width),
            step_bias=self.vector("ssm_dt.bias", step.width),
            skip=self.vector("ssm_d", step.width),
            norm=take(norm, *by_group, flat=True),
            epsilon=keys.epsilon,
            groups=groups,
            heads=step.width,
            head_dim=gate.width // step.width,
            state_dim=state_dim,
        )
        return self.builder.add(scan, gate.width)

    def route(
        self,
        x: Node,
        *,
        normalise: bool,
        bias: bool = False,
        sigmoid: bool = False,
        grouped: bool = False,
        scale: float = 1,
        factors: str | None = None,
    ) -> Routing:
        """`scale` is of the logits, and the tensor `factors` has one for each expert's weight."""
        keys = self.builder.keys
        logits = self.linear(x, "ffn_gate_inp", keys.count("expert_count"), bias=bias) * scale
        ids = self.builder.new_value(keys.count("expert_used_count"))
        route = partial(op.Route, ids=ids.value, logits=logits.value, normalise=normalise, sigmoid=sigmoid)
        if factors:
            route = partial(route, factors=self.vector(factors, logits.width))
        if sigmoid:
            route = partial(route, bias=self.vector("exp_probs_b.bias", logits.width))
        if grouped:
            keys.require_usual("expert_gating_func", 0, SIGMOID if sigmoid else SOFTMAX)
            route = partial(route, groups=keys.expert_groups[0], kept_groups=keys.expert_groups[1])
        else:
            keys.require_usual("expert_group_count", 0, 1)
        return Routing(ids, self.builder.add(route, ids.width))

    def experts(self, x: Node, routing: Routing) -> Node:
        experts = partial(op.RoutedExperts, x=x.value, ids=routing.ids.value, weights=routing.weights.value)
        return self.builder.add(experts, x.width)

    def named(self, name: str) -> str:
        return f"blk.{self.index}.{name}"
