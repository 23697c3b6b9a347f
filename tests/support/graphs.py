"""Graphs of any shape with random weights and no file, and what they compute in float64."""

import zlib
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import xor
from types import SimpleNamespace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from strata_compile.codegen.build import build_target
from strata_compile.codegen.dense.lowering import compile_program
from strata_compile.codegen.limits import Limits
from strata_compile.codegen.spec import choose_spec
from strata_compile.formats.artifact import Artifact
from strata_compile.formats.dtypes.dequantise import dequantise
from strata_compile.formats.dtypes.quant import TYPES_BY_NAME
from strata_compile.formats.graph import operators as op
from strata_compile.formats.graph.caches import with_kv_type
from strata_compile.formats.graph.draft import draft_of
from strata_compile.formats.graph.memory import stage_reserves
from strata_compile.formats.models.generated.random_blocks import random_blocks
from strata_compile.formats.models.generated.synthetic import RandomWeights, geometry
from strata_compile.planner.options import PlanOptions
from strata_compile.planner.plan import plan
from strata_compile.runtime.diagnostics.reference import reference
from strata_compile.runtime.model.starting import start_model
from support.artifacts import machine_for

DELTA, SCAN = "delta", "scan"
BOUNDARY = 7  # the token at which n-grams start anew
_MOST_DRAWN_BLOCKS = 100_003  # a larger matrix repeats these


@dataclass(frozen=True)
class RandomModel:
    hidden: int = 64
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 64
    vocabulary: int = 203
    windows: tuple = (None, None)  # one for each layer, or DELTA or SCAN
    experts: int = 6
    top_k: int = 2
    ffn: int = 32
    expert_types: tuple = ("F16", "F16", "F16")
    types: tuple = ("F16",) * 6  # of q, k, v, the output, the embedding and the head, which None ties
    turning: float = 1  # the share of a head that rotates
    adjacent: bool = False
    head_norms: bool = True
    biases: bool = False  # and sinks
    scaled: bool = False  # as Granite is
    shared_expert: bool = False
    normalise: bool = True
    gated: bool = False  # attention and the shared expert, as in the Qwen hybrids
    delta_heads: tuple = (2, 4, 32)  # of keys and of values, and their size
    state_dim: int = 64  # of a Scan, whose groups and heads those are
    tiled: bool = True
    taps: int = 4
    gating: str = "silu"
    streams: int = 0  # of hyper-connections, which then stand in for the norms
    mix: tuple = (32, "F16", "F16")  # their rank, and the types of down and up
    index: tuple | None = None  # heads, their size, the tokens of a block and the blocks that are chosen
    ngrams: tuple | None = None  # the type and width of a table with four heads, in the last layer
    kv_type: str = "f16"
    router: tuple | None = None  # its groups, and how many of them it keeps
    sigmoid: bool = True  # such a router's scores, to which it adds a bias
    plain_layers: int = 0  # the first, which have a clamped SwiGLU in place of experts
    head_gates: str | None = None  # the gating of attention that has one gate for each head
    whole_norms: bool = False  # of queries and keys
    more_sliding_heads: int = 0
    sandwiched: bool = False  # as Gemma 4 is: norms after each block, normed values, factors and a cap
    latent: bool = False  # attention, whose heads are then the latent's size
    draft: bool = False  # whether a draft layer follows the others
    by_channel: bool = False  # a Delta fades so, and has its keys and values apart
    floor: float | None = None
    sinkhorn: bool = False  # the hyper-connections
    # For each layer, the tokens of a block. Attention is then latent and whole, and an index has weights. In
    # a window it sees summaries, all of them if the index has other blocks.
    blocks: tuple | None = None
    hashed_layers: int | None = None  # the first, of routers by √softplus

    @cached_property
    def graph(self):
        return with_kv_type(_Builder(self).graph(), self.kv_type)

    @cached_property
    def model(self):
        layers = [self.expert_types] * (len(self.windows) + self.draft)
        model = geometry(self.hidden, self.ffn, self.top_k, layers, self.experts)
        model = replace(model, layers=model.layers[self.plain_layers :])
        return replace(model, draft=model.source) if self.draft else model

    @cached_property
    def weights(self):
        return RandomWeights(self.model)

    def matrix(self, weight):
        rows, columns = weight.shape
        quant, size = (
            TYPES_BY_NAME[weight.type],
            1 if weight.name in ("embedding", "ngrams") else columns**-0.5,
        )
        count = rows * columns // quant.block_weights
        drawn = random_blocks(weight.type, min(count, _MOST_DRAWN_BLOCKS), size, _generator(weight))
        return np.resize(drawn, count * quant.block_bytes)

    def table(self, weight):
        rows = self.matrix(weight).reshape(weight.shape[0], -1)
        return SimpleNamespace(
            **dict.fromkeys(("gather", "read"), lambda ids: rows[ids].reshape(len(ids), -1))
        )

    def vector(self, weight):
        noise = _generator(weight).standard_normal(weight.shape, np.float32)
        if "rate" in weight.name:  # from heads that forget at once to ones that hardly do
            return -np.exp(2 * noise - 2)
        if "table" in weight.name:
            ranks = _generator(weight).random((self.vocabulary, self.experts)).argsort()
            return ranks[:, : self.top_k].astype(np.float32).ravel()
        if "blend" in weight.name:
            return noise * (self.streams * self.hidden) ** (-0.5 * ("matrix" in weight.name))
        if "channels" in weight.name:  # from those that forget at once to ones that hardly do
            return 3 * noise - 3
        if "inject" in weight.name:
            return 4 * noise * (self.streams / weight.shape[0]) ** 0.5
        return 1 + noise / 4 if "norm" in weight.name else noise / (1 if "sinks" in weight.name else 4)

    def load(
        self, backend, *slot_limits, path=None, context=512, chunk_tokens=128, sequences=1, trained=None,
        given=None, unused_bytes=None, balances=False, cards=None, **options,
    ):  # fmt: skip
        """`path` is an older architecture, whose code the card at hand is to run.

        With `trained`, sequences may grow beyond `context` to so many tokens. `given` is the start's context.
        `unused_bytes` makes the planned cards so small that each leaves just so much.
        `cards` changes the figures by which they are planned.
        """
        machine = machine_for(*slot_limits)
        machine = replace(machine, gpus=tuple(replace(gpu, **cards or {}) for gpu in machine.gpus))
        manifest = plan(self.model, machine, options=PlanOptions(**{"cpu_share": 0} | options))
        settings = replace(manifest.settings, chunk_tokens=chunk_tokens, context=context, grows=bool(trained))
        settings = replace(settings, balances=balances)
        manifest = replace(manifest, model=replace(manifest.model, trained_context=trained))
        targets = () if backend == "cpu" else (self.target(machine.gpus[0].arch, path),)
        artifact = Artifact(replace(manifest, settings=settings), targets)
        if unused_bytes is not None:
            artifact = replace(artifact, manifest=self._leaving(artifact.manifest, unused_bytes))
        return start_model(
            backend, artifact, self.graph, self.weights, self, strict=True, sequences=sequences, context=given
        )

    def _leaving(self, manifest, unused_bytes):
        gpus, settings = list(manifest.machine.gpus), manifest.settings
        for card in manifest.cards:
            layers = range(card.first_layer, card.end_layer)
            dense = stage_reserves(self.model, self.graph, layers, settings.chunk_tokens, settings.context)
            size = sum((card.reserves | dense).values()) + card.arena_bytes + unused_bytes
            gpus[card.gpu] = replace(gpus[card.gpu], memory_bytes=size)
        return replace(manifest, machine=replace(manifest.machine, gpus=tuple(gpus)))

    def target(self, arch, path=None):
        experts = build_target(replace(choose_spec(self.model, path or arch), arch=arch))
        return replace(
            experts, program=compile_program(self.model, self.graph, arch, Limits.of(path or arch))
        )

    def tokens(self, count, seed=0):
        return np.random.default_rng(seed).integers(self.vocabulary, size=count).tolist()

    def logits(self, tokens):
        """Of one sequence."""
        return self._values(tokens)[self.graph.logits]

    def routes(self, tokens):
        values = self._values(tokens)
        return np.array([values[each.ids] for each in self.graph.operators if isinstance(each, op.Route)])

    def draft_logits(self, tokens, drafts):
        """Those that follow the last of the drafts, or without any the last token."""
        draft, results = draft_of(self.graph), []
        for count in range(len(drafts) + 1):
            values = self._values([*tokens, *drafts[:count]], results)
            results.append(values[draft.result][-1])
        return values[draft.logits][-1]

    def _values(self, tokens, results=()):
        """`results` are those of the drafts that the last tokens came from."""
        values = {}
        for operator in self.graph.operators:
            if isinstance(operator, op.Draft):
                x = values[operator.x]
                values[operator.out] = np.vstack([0 * x[:1], x[: len(x) - 1 - len(results)], *results])
                continue
            values[operator.out] = self._compute(operator, values, tokens)
        return values

    def _floats(self, weight):
        if len(weight.shape) == 1:
            return self.vector(weight).astype(np.float64)
        return dequantise(weight.type, self.matrix(weight)).reshape(weight.shape).astype(np.float64)

    def _compute(self, o, values, tokens):
        inputs, rows = [values[each] for each in op.inputs_of(o)], len(tokens)
        match o:
            case op.Embed():
                return self._floats(o.table)[tokens]
            case op.Ngrams():
                return self._floats(o.table)[_ngram_rows(o, tokens)].reshape(rows, -1)
            case op.Compress():
                rotation = o.rotation is not None and self.graph.rotations[o.rotation]
                return _compressed(o, rotation, *inputs, *map(self._floats, op.weights_of(o)))
            case op.Keep():
                return inputs[0]
            case op.Blend():
                blended, values[o.shares] = _blended(
                    o, self.streams, *inputs, *map(self._floats, op.weights_of(o))
                )
                return blended
            case op.Index(query_norm=None):
                queries, keys = (
                    inputs[0].reshape(rows, o.heads, -1),
                    inputs[1][o.block_tokens - 1 :: o.block_tokens],
                )
                queries = (
                    queries if o.rotation is None else _rotated(queries, self.graph.rotations[o.rotation])
                )
                scores = (np.maximum(queries @ keys.T, 0) * inputs[2][..., None]).sum(axis=1)
                return _seen(scores, o.block_tokens, self.graph.widths[o.out])
            case op.Index():
                norms, count = map(self._floats, op.weights_of(o)), self.graph.widths[o.out]
                return _seen(
                    block_scores(o, *inputs, *norms, self.graph.rotations[o.rotation]), o.block_tokens, count
                )
            case op.Mix():
                mixed, values[o.shares] = _mixed(
                    o, self.streams, *inputs, *map(self._floats, op.weights_of(o))
                )
                return mixed
            case op.Spread():
                y, streams, shares = inputs if inputs[1:] else (*inputs, 0, np.ones((rows, self.streams)))
                shares, mixing = np.split(shares, [self.streams], axis=1)
                if mixing.size:
                    streams = mixing.reshape(rows, self.streams, -1).swapaxes(1, 2) @ streams.reshape(
                        rows, self.streams, -1
                    )
                    streams = streams.reshape(rows, -1)
                return streams + (shares[:, :, None] * y[:, None]).reshape(rows, -1)
            case op.Recall():
                return _recalled(o, *inputs, *map(self._floats, op.weights_of(o)))
            case op.Pair():
                embedded, hidden = (each.reshape(rows, -1, self.hidden) for each in inputs)
                norms = (self._floats(each).reshape(-1, self.hidden) for each in op.weights_of(o))
                embedded, hidden = (
                    _unit(x, o.epsilon) * n for x, n in zip((embedded, hidden), norms, strict=True)
                )
                return np.hstack([embedded[:, 0], hidden[:, o.stream]])
            case op.Join():
                return np.hstack(inputs)
            case op.Norm():
                x = inputs[0].reshape(rows, -1, o.weight.shape[0])
                return (_unit(x, o.epsilon) * self._floats(o.weight)).reshape(rows, -1)
            case op.Linear():
                x, weight = inputs[0].reshape(rows, o.runs, -1), self._floats(o.weight)
                products = x.swapaxes(0, 1) @ weight.reshape(o.runs, -1, x.shape[-1]).swapaxes(1, 2)
                return np.hstack(products) + (self._floats(o.bias) if o.bias else 0)
            case op.Rope():
                heads = inputs[0].reshape(rows, -1, o.head_dim)
                return _rotated(heads, self.graph.rotations[o.rotation]).reshape(rows, -1)
            case op.Attend(value=None, turned=None):
                sinks, seen = self._floats(o.sinks) if o.sinks else -np.inf, o.blocks is None or inputs[-1]
                attended = _attended_whole(o, *inputs[:2], values.get(o.summaries), sinks, seen)
                if o.undone is not None:
                    attended = _rotated(attended, self.graph.rotations[o.undone], -1)
                return attended.reshape(rows, -1)
            case op.Attend(value=None):
                q, k, turned_q, turned_k = inputs
                q = np.concatenate([each.reshape(rows, o.heads, -1) for each in (q, turned_q)], -1).swapaxes(
                    0, 1
                )
                k = np.hstack([k, turned_k])[None]
                return _attended(o, q, k, k[..., : o.head_dim], -np.inf, True)
            case op.Attend():
                heads = [each.reshape(rows, -1, o.head_dim).swapaxes(0, 1) for each in inputs[:3]]
                heads[2] = heads[2] if o.value_epsilon is None else _unit(heads[2], o.value_epsilon)
                sinks = self._floats(o.sinks) if o.sinks else -np.inf
                attended = _attended(o, *heads, sinks, True if o.blocks is None else inputs[-1])
                if o.gate is None:
                    return attended
                return attended * _FUNCTIONS[o.gating](inputs[3]).repeat(attended.size // inputs[3].size, 1)
            case op.Delta():
                mixed = np.hstack([inputs[0], *inputs[4:]])
                return _recurred(o, mixed, *inputs[1:4], *map(self._floats, op.weights_of(o)))
            case op.Scan():
                return _scanned(o, *inputs, *map(self._floats, op.weights_of(o)))
            case op.Map(function="clamp"):
                return inputs[0].clip(-o.constant, o.constant)
            case op.Map(function="limit"):
                return np.minimum(inputs[0], o.constant)
            case op.Map(function="cap"):
                return o.constant * np.tanh(inputs[0] / o.constant)
            case op.Map():
                return (
                    _FUNCTIONS[o.function](*inputs) * o.constant * (self._floats(o.factor) if o.factor else 1)
                )
            case op.Route(sigmoid=True):
                scores = _FUNCTIONS["root_softplus" if o.root_softplus else "sigmoid"](inputs[0])
                if o.table:
                    values[o.ids] = ids = self._floats(o.table).astype(int).reshape(-1, self.top_k)[tokens]
                else:
                    values[o.ids] = ids = _ranked(o, scores + self._floats(o.bias))[:, : self.top_k]
                chosen = np.take_along_axis(scores, ids, axis=1)
                return chosen / (chosen.sum(axis=1, keepdims=True) if o.normalise else 1)
            case op.Route():
                values[o.ids] = ids = _ranked(o, inputs[0])[:, : self.top_k]
                terms = np.exp(inputs[0] - inputs[0].max(axis=1, keepdims=True))
                chosen = np.take_along_axis(terms, ids, axis=1)
                factors = self._floats(o.factors)[ids] if o.factors else 1
                return factors * chosen / (chosen if o.normalise else terms).sum(axis=1, keepdims=True)
            case op.RoutedExperts():
                (layer,) = (each for each in self.model.layers if each.index == o.layer)
                return reference(self.weights, layer, *inputs).exact


def apart(ours, exact):
    """Each row's relative error. A close choice of the router's can tip, so tests bound most rows."""
    return np.linalg.norm(ours - exact, axis=1) / np.linalg.norm(exact, axis=1)


_FUNCTIONS = {
    "add": np.add,
    "multiply": np.multiply,
    "scale": np.positive,
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "gelu": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "softplus": lambda x: np.logaddexp(0, x),
    "root_softplus": lambda x: np.sqrt(np.logaddexp(0, x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
}


def _generator(weight):
    return np.random.default_rng(zlib.crc32(weight.name.encode()))


def _rotated(heads, rotation, step=1):
    pairs, result = len(rotation.frequencies), heads.copy()
    first = slice(0, 2 * pairs, 2) if rotation.adjacent else slice(pairs)
    second = slice(1, 2 * pairs, 2) if rotation.adjacent else slice(pairs, 2 * pairs)
    angles = step * np.arange(len(heads))[:, None, None] * np.array(rotation.frequencies)
    turned = (heads[..., first] + 1j * heads[..., second]) * np.exp(1j * angles) * rotation.scale
    result[..., first], result[..., second] = turned.real, turned.imag
    return result


def _ranked(route, scores):
    grouped = scores.reshape(len(scores), route.groups, -1)
    ranks = np.argsort(np.argsort(-np.sort(grouped)[..., -1 - route.sigmoid :].sum(-1), kind="stable"))
    allowed = np.where(ranks[..., None] < route.kept_groups, grouped, -np.inf)
    return np.argsort(-allowed.reshape(scores.shape), kind="stable")


def _unit(x, epsilon):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon)


def _ngram_rows(ngrams, tokens):
    size, rows, known = len(ngrams.multipliers), [], []
    for token in tokens:
        last = [token, *known, *[ngrams.boundary] * size]
        products = [each * factor % 2**64 for each, factor in zip(last, ngrams.multipliers, strict=False)]
        lengths = 2 + np.arange(len(ngrams.sizes)) // (len(ngrams.sizes) // (size - 1))
        heads = zip(lengths, ngrams.sizes, ngrams.offsets, strict=True)
        rows.append([reduce(xor, products[:length]) % count + offset for length, count, offset in heads])
        known = [] if token == ngrams.boundary else [token, *known[:size]]
    return np.array(rows)


def block_scores(index, query, key, query_norm, key_norm, rotation, positions=slice(None)):
    """Of all whole blocks, also those that a position cannot see yet."""
    rows, size = len(query), index.block_tokens
    means = key[: rows // size * size].reshape(-1, size, index.head_dim).mean(axis=1, keepdims=True)
    keys = _rotated(_unit(means, index.epsilon) * key_norm, rotation, size)[:, 0]
    queries = _rotated(_unit(query.reshape(rows, index.heads, -1), index.epsilon) * query_norm, rotation)
    return np.maximum(queries[positions] @ keys.T, 0).sum(axis=1)


def _seen(all_scores, size, count):
    """What stands for an Index's result: whether each row may see each position."""
    seen = np.ones((len(all_scores),) * 2, bool)
    for row, scores in enumerate(all_scores):
        for block in np.argsort(-scores[: (row + 1) // size], kind="stable")[count:]:
            seen[row, block * size : (block + 1) * size] = False
    return seen


def _mixed(mix, count, x, norm, down, up, inject=None):
    normed = _unit(x.reshape(len(x), count, -1), mix.epsilon).reshape(x.shape) * norm
    gates = _FUNCTIONS["sigmoid"](_FUNCTIONS["silu"](normed @ down.T / count) @ up.T)
    shares = mix.inject and 2 * _FUNCTIONS["sigmoid"](normed @ inject.reshape(count, -1).T / count)
    return (normed * gates).reshape(len(x), count, -1).mean(axis=1), shares


def _blended(blend, count, x, matrix=None, bias=None, scales=None):
    streams, sigmoid = x.reshape(len(x), count, -1), _FUNCTIONS["sigmoid"]
    if matrix is None:
        return streams.mean(axis=1), None
    logits = _unit(x, blend.epsilon) @ matrix.reshape(len(bias), -1).T
    scaled = logits * scales.repeat([count, count, count**2][: len(scales)]) + bias
    into, out_of, mixing = np.split(scaled, [count, 2 * count], axis=1)
    mixing = np.exp(mixing.reshape(len(x), -1, count) if mixing.size else np.zeros((len(x), 1, 1)))
    mixing = mixing / mixing.sum(2, keepdims=True) + blend.floor
    for axis in [1, *[2, 1] * (blend.rounds - 1)]:
        mixing /= mixing.sum(axis, keepdims=True) + blend.floor
    shares = np.hstack([2 * sigmoid(out_of), mixing.reshape(len(x), -1)])
    return (streams * (sigmoid(into) + blend.floor)[..., None]).sum(axis=1), shares


def _compressed(compress, rotation, x, gates, bias, norm, norm_bias=None):
    size, width, summaries = compress.block_tokens, len(norm), np.zeros((len(x), len(norm)))
    gates = gates + np.resize(bias, gates.shape)
    for block in range(len(x) // size):
        parts = [np.s_[block * size : (block + 1) * size, -width:]]
        parts += [np.s_[(block - 1) * size : block * size, :width]] * (compress.overlaps and block > 0)
        own, terms = (np.vstack([each[part] for part in parts]) for each in (x, np.exp(gates)))
        if norm_bias is not None:
            own = _unit(own - own.mean(1, keepdims=True), compress.epsilon) * norm + norm_bias
        mean = (own * terms).sum(0) / terms.sum(0)
        summaries[(block + 1) * size - 1] = (
            _unit(mean, compress.epsilon) * norm if norm_bias is None else mean
        )
    if rotation:
        summaries[size - 1 :: size] = _rotated(summaries[size - 1 :: size, None], rotation, size)[:, 0]
    return summaries


def _attended_whole(attend, q, k, summaries, sinks, seen):
    """By row and head. A summary counts as a second token at the position that ends its block."""
    rows, q = len(q), q.reshape(len(q), attend.heads, -1)
    ages = np.subtract.outer(*[np.arange(rows)] * 2)
    chosen, recent = seen & (ages >= 0), (ages >= 0) & (ages < (attend.sliding_window or np.inf))
    if summaries is None:
        seen = chosen & recent
    else:
        seen = np.hstack([recent, chosen & (np.arange(1, rows + 1) % attend.block_tokens == 0)])
        k = np.vstack([k, summaries])
    if bits := {"q8_0": 8, "q4_0": 4}.get(attend.kv_type):
        k = _cached(k[None], bits, False)[0]
    q = q if attend.query_epsilon is None else _unit(q, attend.query_epsilon)
    terms = np.exp(attend.scale * q @ k.T) * seen[:, None]
    return terms @ k / (terms.sum(2) + np.exp(sinks))[..., None]


def _recalled(recall, x, key, value, query_norm, key_norm, value_norm, taps):
    rows, width = value.shape

    def normed(wide, norm):
        return _unit(wide.reshape(rows, -1, width), recall.epsilon) * norm.reshape(-1, width)

    agreement = (normed(x, query_norm) * normed(key, key_norm)).sum(-1, keepdims=True) / np.sqrt(width)
    root = np.sign(agreement) * np.sqrt(np.maximum(abs(agreement), op.LEAST_AGREEMENT))
    gained = (_FUNCTIONS["sigmoid"](root) * value[:, None]).reshape(rows, -1)
    reach = (recall.tap_count - 1) * recall.dilation
    padded = np.pad(normed(gained, value_norm).reshape(rows, -1), ((reach, 0), (0, 0)))
    seen = sliding_window_view(padded, reach + 1, axis=0)[..., :: recall.dilation]
    return x + gained + _FUNCTIONS["silu"]((seen * taps.reshape(recall.channels, -1)).sum(-1))


def _cached(heads, bits, is_key):
    """What a quantised cache gives back. A key is turned back too, so that its query can stay as it is."""
    size = heads.shape[-1]
    padded, matrix = np.pad(heads, ((0, 0), (0, 0), (0, -size % 64))), np.ones((1, 1))
    while is_key and padded.shape[-1] % (2 * len(matrix)) == 0:
        matrix = np.kron(matrix, [[1, 1], [1, -1]]) / np.sqrt(2)
    blocks, least = (padded.reshape(-1, len(matrix)) @ matrix).reshape(-1, 32), -(2 ** (bits - 1))
    scales = (np.take_along_axis(blocks, abs(blocks).argmax(1)[:, None], 1) / least).astype(np.float16)
    rounded = np.clip(np.rint(blocks / np.where(scales, scales, 1)), least, -1 - least) * scales
    return (rounded.reshape(-1, len(matrix)) @ matrix.T).reshape(padded.shape)[..., :size]


def _attended(attend, q, k, v, sinks, seen):
    if bits := {"q8_0": 8, "q4_0": 4}.get(attend.kv_type):
        k, v = _cached(k, bits, not attend.turned), _cached(v, bits, False)
    k, v = (np.repeat(each, attend.heads // attend.kv_heads, axis=0) for each in (k, v))
    ages = np.subtract.outer(*[np.arange(q.shape[1])] * 2)
    scores = np.where(
        seen & (ages >= 0) & (ages < (attend.sliding_window or np.inf)), q @ k.swapaxes(1, 2), -np.inf
    )
    peaks = attend.scale * scores.max(axis=2, keepdims=True)
    terms = np.exp(attend.scale * scores - peaks)
    totals = terms.sum(axis=2, keepdims=True) + np.exp(np.reshape(sinks, (-1, 1, 1)) - peaks)
    return (terms / totals @ v).swapaxes(0, 1).reshape(q.shape[1], -1)


def _recurred(delta, mixed, gate, alpha, beta, taps, rate, alpha_bias, norm):
    rows, size, silu = len(mixed), delta.head_dim, _FUNCTIONS["silu"]
    seen = sliding_window_view(np.pad(mixed, ((delta.tap_count - 1, 0), (0, 0))), delta.tap_count, axis=0)
    heads = silu((seen * taps.reshape(delta.channels, -1)).sum(-1)).reshape(rows, -1, size)
    q, k, v = np.split(heads, [delta.key_heads, 2 * delta.key_heads], axis=1)
    numbers = np.arange(delta.value_heads)
    own = numbers % delta.key_heads if delta.tiled else numbers * delta.key_heads // delta.value_heads
    q, k = ((x / np.sqrt((x * x).sum(-1, keepdims=True) + op.DELTA_EPSILON))[:, own] for x in (q, k))
    biased, rate = (alpha + alpha_bias).reshape(rows, delta.value_heads, 1, -1), rate[:, None, None]
    powers = (
        delta.floor * _FUNCTIONS["sigmoid"](-rate * biased) if delta.floor else rate * np.logaddexp(0, biased)
    )
    kept, taken = np.exp(powers), _FUNCTIONS["sigmoid"](beta)
    state, y = np.zeros((delta.value_heads, size, size)), np.empty_like(v)
    for t in range(rows):
        state *= kept[t]
        change = taken[t, :, None] * (v[t] - np.einsum("hvk,hk->hv", state, k[t]))
        state += change[:, :, None] * k[t, :, None]
        y[t] = np.einsum("hvk,hk->hv", state, q[t]) / np.sqrt(size)
    return (_unit(y, delta.epsilon) * norm).reshape(rows, -1) * _FUNCTIONS[delta.gating](gate)


def _scanned(scan, mixed, gate, step, taps, tap_bias, rate, step_bias, skip, norm):
    rows, silu = len(mixed), _FUNCTIONS["silu"]
    seen = sliding_window_view(np.pad(mixed, ((scan.tap_count - 1, 0), (0, 0))), scan.tap_count, axis=0)
    v, both = np.split(silu((seen * taps.reshape(scan.channels, -1)).sum(-1) + tap_bias), [gate.shape[1]], 1)
    k, q = both.reshape(rows, 2, scan.groups, -1).repeat(scan.heads // scan.groups, 2).swapaxes(0, 1)
    v, steps = v.reshape(rows, scan.heads, -1), np.logaddexp(0, step + step_bias)[..., None, None]
    state, y = np.zeros(scan.state_shape), v * skip[:, None]
    for t in range(rows):
        state = state * np.exp(rate[:, None, None] * steps[t]) + steps[t] * v[t, :, :, None] * k[t, :, None]
        y[t] += np.einsum("hvk,hk->hv", state, q[t])
    return (
        _unit((y.reshape(rows, -1) * silu(gate)).reshape(rows, scan.groups, -1), scan.epsilon).reshape(
            rows, -1
        )
        * norm
    )


class _Builder:
    def __init__(self, shape):
        self._shape, self._widths, self._operators, self._layer = shape, [], [], 0
        self._rotations = {}

    def graph(self):
        shape = self._shape
        table = op.Weight("embedding", shape.types[4], (shape.vocabulary, shape.hidden))
        x = self._scaled(self._add(op.Embed, shape.hidden, table), 1.5)
        normed = self._connected(x) if shape.streams else self._summed(x)
        head = replace(table, name="head", type=shape.types[5]) if shape.types[5] else table
        logits = self._scaled(self._add(op.Linear, shape.vocabulary, normed, head), 0.25)
        if shape.sandwiched:
            self._map("cap", logits, constant=2.0)
        if shape.draft:
            self._draft(table, head)
        pairs = int((op.TURNED_DIM if shape.latent else shape.head_dim) * shape.turning) // 2
        frequencies = tuple(float(np.float32(1e4 ** (-n / pairs))) for n in range(pairs))
        rotation = op.Rotation(frequencies, shape.adjacent, 1.1 if shape.scaled else 1)
        rotations = (rotation,) * (bool(set(shape.windows) - {DELTA, SCAN}))
        if shape.blocks:
            rotations = tuple(self._rotations)
        return op.ModelGraph(tuple(self._widths), rotations, tuple(self._operators))

    def _draft(self, table, head):
        shape, layer = self._shape, self._layer
        own_head = [replace(each, layer=layer + 1) for each in self._operators if each.layer == layer]
        del self._operators[-len(own_head) :]
        self._operators.append(replace(own_head[0], layer=layer, out=(x := len(self._widths))))
        wide, place = self._widths[own_head[0].out], len(self._operators)
        self._widths += [wide, wide]
        embedded = self._add(op.Embed, shape.hidden, table)
        norms = self._vector("embedded.norm", shape.hidden), self._vector("hidden.norm", wide)
        parts = [
            self._linear(
                self._add(op.Pair, 2 * shape.hidden, embedded, x + 1, *norms, 1e-5, n),
                "pair",
                shape.hidden,
                shape.types[0],
            )
            for n in range(wide // shape.hidden)
        ]
        if shape.streams:
            y, rest = self._connected_layer(
                self._add(op.Join, wide, tuple(parts)), shape.blocks and shape.windows[-1]
            )
            result = self._add(op.Spread, wide, y, *rest)
        else:
            result = self._norm(self._summed_layer(*parts, None), "result")
        self._layer += 1
        row = self._mix(result, "head")[0] if shape.streams else result
        logits = self._add(op.Linear, shape.vocabulary, row, head)
        self._operators.insert(place, op.Draft(layer, x + 1, x, result, logits))
        self._operators += own_head

    def _summed(self, x):
        windows = self._shape.windows
        for self._layer, window in enumerate(windows):
            x = self._summed_layer(x, window)
        self._layer += 1
        return self._norm(x, "head")

    def _sandwiched_layer(self, x, window):
        shape = self._shape
        x = self._map("add", x, self._norm(self._attention(self._norm(x, "attention"), window), "attended"))
        own, ids = self._norm(x, "experts"), len(self._widths)
        self._widths.append(shape.top_k)
        logits = self._map(
            "scale", self._linear(self._norm(x, "router"), "router", shape.experts, "F32"), constant=0.8
        )
        weights = self._add(
            op.Route, shape.top_k, ids, logits, True, factors=self._vector("norm of each", shape.experts)
        )
        h = self._norm(x, "mlp")
        gate, up = (self._linear(h, name, shape.ffn, shape.types[0]) for name in ("gate", "up"))
        plain = self._linear(
            self._map("multiply", self._map("gelu", gate), up), "down", shape.hidden, shape.types[0]
        )
        routed = self._add(op.RoutedExperts, shape.hidden, own, ids, weights)
        both = self._map("add", self._norm(plain, "plain"), self._norm(routed, "routed"))
        x = self._map("add", x, self._norm(both, "both"))
        return self._add(op.Map, shape.hidden, "scale", (x,), factor=self._vector("norm of all", 1))

    def _summed_layer(self, x, window):
        if self._shape.sandwiched:
            return self._sandwiched_layer(x, window)
        x = self._map("add", x, self._scaled(self._attention(self._norm(x, "attention"), window), 0.7))
        return self._map("add", x, self._scaled(self._mixture(self._norm(x, "experts")), 0.7))

    def _connected_layer(self, x, window):
        mixed, shares = self._mix(x, "attention")
        x = self._add(op.Spread, self._widths[x], self._attention(mixed, window), x, shares)
        mixed, shares = self._mix(x, "experts")
        return self._mixture(mixed), (x, shares)

    def _connected(self, y):
        shape, rest = self._shape, ()
        wide = shape.streams * shape.hidden
        for self._layer, window in enumerate(shape.windows):
            x = self._add(op.Spread, wide, y, *rest)
            if shape.ngrams and self._layer == len(shape.windows) - 1:
                x = self._recall(x)
            y, rest = self._connected_layer(x, window)
        self._layer += 1
        return self._mix(self._add(op.Spread, wide, y, *rest), "head")[0]

    def _blend(self, x, name):
        shape, shares = self._shape, None if name == "head" else len(self._widths)
        if name == "head" and shape.by_channel:
            return self._norm(self._add(op.Blend, shape.hidden, x), name), None
        self._widths += [] if shares is None else [shape.streams * (1 + shape.streams)]
        logits = shape.streams + (0 if shares is None else self._widths[shares])
        sizes = {
            "blend matrix": logits * self._widths[x],
            "blend bias": logits,
            "norm scales": 1 if shares is None else 3,
        }
        weights = (self._vector(f"{name}.{part}", size) for part, size in sizes.items())
        return self._norm(self._add(op.Blend, shape.hidden, x, *weights, 1e-5, 1e-2, 5, shares), name), shares

    def _mix(self, x, name):
        if self._shape.sinkhorn:
            return self._blend(x, name)
        shape, wide, (rank, *types) = self._shape, self._widths[x], self._shape.mix
        down = op.Weight(f"{self._layer}.{name}.down", types[0], (rank, wide))
        up = op.Weight(f"{self._layer}.{name}.up", types[1], (wide, rank))
        inject = shares = None
        if name != "head":
            inject, shares = self._vector(f"{name}.inject", shape.streams * wide), len(self._widths)
            self._widths.append(shape.streams)
        norm = self._vector(f"{name}.norm", wide)
        return self._add(op.Mix, shape.hidden, x, norm, 1e-5, down, up, inject, shares), shares

    def _recall(self, x):
        shape, wide, (type_name, width) = self._shape, self._widths[x], self._shape.ngrams
        table, multipliers = op.Weight("ngrams", type_name, (90, width)), (2**63 + 11, 3**30, 5**20)
        rows = self._add(
            op.Ngrams, 4 * width, table, multipliers, (17, 19, 23, 29), (0, 17, 36, 59), BOUNDARY
        )
        key = self._linear(rows, "recall key", wide, shape.types[0])
        value = self._linear(rows, "recall value", shape.hidden, shape.types[0])
        norms = (self._vector(f"recall.{name}.norm", wide) for name in ("query", "key", "value"))
        taps = self._vector("recall taps", wide * shape.taps)
        return self._add(op.Recall, wide, x, key, value, *norms, taps, 3, 1e-5)

    def _index(self, x):
        heads, size, block_tokens, count = self._shape.index
        query, key = self._linear(x, "index q", heads * size, "F32"), self._linear(x, "index k", size, "F32")
        norms = (self._vector(f"index.{name}.norm", size) for name in "qk")
        return self._add(
            op.Index, count, query, key, *norms, 1e-5, 0, heads, size, block_tokens
        ), block_tokens

    def _attention(self, x, window):
        if window == DELTA:
            return self._delta(x)
        if window == SCAN:
            return self._scan(x)
        if self._shape.blocks:
            return self._whole_latent(x, window)
        if self._shape.latent:
            return self._latent(x)
        shape, size = self._shape, self._shape.head_dim
        heads = shape.heads + shape.more_sliding_heads * bool(window)
        counts = {"q": heads, "k": shape.kv_heads, "v": shape.kv_heads}
        names = "qk" if shape.sandwiched else "qkv"
        q, k, *v = (
            self._linear(x, name, counts[name] * size, shape.types[n]) for n, name in enumerate(names)
        )
        (v,) = v or [k]
        gates = heads if shape.head_gates else heads * size * shape.gated
        gate = self._linear(x, "attention gate", gates, shape.types[0]) if gates else None
        if shape.head_norms:
            width = None if shape.whole_norms else size
            q, k = self._norm(q, "q", width), self._norm(k, "k", width)
        q, k = (self._add(op.Rope, self._widths[each], each, size, 0) for each in (q, k))
        sinks = self._vector("sinks", heads) if shape.biases else None
        geometry = heads, shape.kv_heads, size, 1.5 * size**-0.5, window, sinks, gate
        geometry += self._index(x) if shape.index else ()
        attended = self._add(
            op.Attend,
            heads * size,
            q,
            k,
            v,
            *geometry,
            gating=shape.head_gates or "sigmoid",
            value_epsilon=1e-5 if shape.sandwiched else None,
        )
        return self._linear(attended, "output", shape.hidden, shape.types[3])

    def _scan(self, x):
        shape, (groups, heads, size) = self._shape, self._shape.delta_heads
        counts = {
            "mixed": heads * size + 2 * groups * shape.state_dim,
            "scan gate": heads * size,
            "step": heads,
        }
        inputs = [self._linear(x, name, count, shape.types[0]) for name, count in counts.items()]
        sizes = {"taps": counts["mixed"] * shape.taps, "tap bias": counts["mixed"]}
        sizes |= dict.fromkeys(("rate", "step bias", "skip"), heads) | {"scan.norm": heads * size}
        vectors = (self._vector(*each) for each in sizes.items())
        scanned = self._add(
            op.Scan, heads * size, *inputs, *vectors, 1e-5, *shape.delta_heads, shape.state_dim
        )
        return self._linear(self._map("relu2", scanned), "output", shape.hidden, shape.types[3])

    def _latent(self, x):
        shape, heads, size = self._shape, self._shape.heads, self._shape.head_dim
        counts = {"q": heads * 64, "k": size, "turned q": heads * op.TURNED_DIM, "turned k": op.TURNED_DIM}
        q, k, *turned = (self._linear(x, name, count, shape.types[0]) for name, count in counts.items())
        q, k = self._linear(q, "absorb", heads * size, shape.types[1], heads), self._norm(k, "k")
        turned = tuple(self._add(op.Rope, self._widths[each], each, op.TURNED_DIM, 0) for each in turned)
        attended = self._add(
            op.Attend, heads * size, q, k, None, heads, 1, size, 1.5 * size**-0.5, turned=turned
        )
        values = self._linear(attended, "v", heads * 128, shape.types[2], heads)
        return self._linear(values, "output", shape.hidden, shape.types[3])

    def _whole_latent(self, x, window):
        shape, heads, size = self._shape, self._shape.heads, self._shape.head_dim
        tokens, more = (*shape.blocks, shape.blocks[-1])[self._layer], {}
        q = self._linear(x, "q", heads * size, shape.types[0])
        k = self._norm(self._linear(x, "k", size, shape.types[1]), "k")
        if window:
            q, k = (
                self._add(op.Rope, self._widths[each], each, size, self._last_pairs(size)) for each in (q, k)
            )
            more = {
                "query_epsilon": 1e-5,
                "undone": self._last_pairs(size),
                "sinks": self._vector("sinks", heads),
            }
        if shape.index and tokens == shape.index[2]:
            index_heads, width, _, count = shape.index
            query, key = (
                self._linear(x, "index q", index_heads * width, "F32"),
                self._compress(x, "index", width, tokens, window),
            )
            form = self._last_pairs(width) if window else None, index_heads, width, tokens
            weights = self._linear(x, "index weights", index_heads, "F32")
            more["blocks"] = self._add(op.Index, count, query, key, None, None, 0.0, *form, weights)
        if window and tokens:
            more["summaries"] = self._add(
                op.Keep, size, self._compress(x, "summary", size, tokens, window), size, tokens
            )
        geometry = heads, 1, size, 1.5 * size**-0.5, window
        attended = self._add(op.Attend, heads * size, q, k, None, *geometry, block_tokens=tokens or 1, **more)
        return self._linear(attended, "output", shape.hidden, shape.types[3])

    def _compress(self, x, name, width, tokens, turned):
        overlaps = bool(turned) and tokens <= 16
        inputs = [self._linear(x, f"{name} {part}", width << overlaps, "F32") for part in ("x", "gates")]
        weights = (
            self._vector(f"{name} sinks", tokens * width << overlaps),
            self._vector(f"{name}.norm", width),
        )
        last = (None, self._last_pairs(width)) if turned else (self._vector(f"{name} bias", width), None)
        return self._add(op.Compress, width, *inputs, *weights, 1e-5, tokens, overlaps, *last)

    def _last_pairs(self, size):
        """The number of a rotation."""
        frequencies = (0.0,) * (size // 2 - 8) + tuple(0.5**n for n in range(8))
        return self._rotations.setdefault(op.Rotation(frequencies, True), len(self._rotations))

    def _kda(self, x):
        shape, (_, heads, size) = self._shape, self._shape.delta_heads
        mixed, k, v, gate, alpha = (self._linear(x, name, heads * size, shape.types[0]) for name in "qkvga")
        sizes = {
            "taps": 3 * heads * size * shape.taps,
            "rate": heads,
            "channels": heads * size,
            "delta.norm": size,
        }
        inputs = mixed, gate, alpha, self._linear(x, "beta", heads, "F32")
        form = 1e-5, heads, heads, size, False, "sigmoid", shape.floor, (k, v)
        recurred = self._add(
            op.Delta, heads * size, *inputs, *(self._vector(*each) for each in sizes.items()), *form
        )
        return self._linear(recurred, "output", shape.hidden, shape.types[3])

    def _delta(self, x):
        if self._shape.by_channel:
            return self._kda(x)
        shape, (key_heads, value_heads, size) = self._shape, self._shape.delta_heads
        channels, width = (2 * key_heads + value_heads) * size, value_heads * size
        inputs = [
            self._linear(x, "mixed", channels, shape.types[0]),
            self._linear(x, "delta gate", width, shape.types[2]),
            *(self._linear(x, name, value_heads, "F32") for name in ("alpha", "beta")),
        ]
        sizes = {"taps": channels * shape.taps, "rate": value_heads, "step": value_heads, "delta.norm": size}
        vectors = (self._vector(*each) for each in sizes.items())
        recurred = self._add(
            op.Delta, width, *inputs, *vectors, 1e-5, *shape.delta_heads, shape.tiled, shape.gating
        )
        return self._linear(recurred, "output", shape.hidden, shape.types[3])

    def _mixture(self, x):
        shape = self._shape
        if self._layer < shape.plain_layers:
            gate, up = (self._linear(x, name, shape.ffn, shape.types[0]) for name in ("gate", "up"))
            clamped = (self._map("clamp", each, constant=0.7) for each in (self._map("silu", gate), up))
            return self._linear(self._map("multiply", *clamped), "down", shape.hidden, shape.types[0])
        logits = self._linear(x, "router", shape.experts, "F32")
        self._widths.append(shape.top_k)
        ids = len(self._widths) - 1
        bias = self._vector("choice", shape.experts) if shape.sigmoid else None
        grouping = (shape.sigmoid, bias, *shape.router) if shape.router else ()
        if shape.hashed_layers is not None:
            table = (
                self._vector("table", shape.vocabulary * shape.top_k)
                if self._layer < shape.hashed_layers
                else None
            )
            grouping = True, None if table else bias, 1, 1, None, True, table
        weights = self._add(op.Route, shape.top_k, ids, logits, shape.normalise, *grouping)
        routed = self._add(op.RoutedExperts, shape.hidden, x, ids, weights)
        if not shape.shared_expert:
            return routed
        gate, up = (self._linear(x, name, shape.ffn, shape.types[0]) for name in ("gate", "up"))
        if shape.gated:
            share = self._linear(x, "share", 1, "F32")
            inner = self._map("multiply", self._map("silu", gate), up)
            inner = self._map("multiply", inner, self._map("sigmoid", share))
        elif shape.sinkhorn:
            active = self._map("silu", self._map("limit", gate, constant=0.7))
            inner = self._map("multiply", active, self._map("clamp", up, constant=0.7))
        else:
            inner = self._map("multiply", self._map("silu", gate), self._map("sigmoid", up))
        return self._map("add", routed, self._linear(inner, "down", shape.hidden, shape.types[0]))

    def _linear(self, x, name, rows, type_name, runs=1):
        weight = op.Weight(f"{self._layer}.{name}", type_name, (rows, self._widths[x] // runs))
        return self._add(
            op.Linear,
            rows,
            x,
            weight,
            self._vector(f"{name}.bias", rows) if self._shape.biases else None,
            runs,
        )

    def _norm(self, x, name, width=None):
        return self._add(
            op.Norm, self._widths[x], x, self._vector(f"{name}.norm", width or self._widths[x]), 1e-5
        )

    def _vector(self, name, width):
        return op.Weight(f"{self._layer}.{name}", "F32", (width,))

    def _scaled(self, x, factor):
        return self._map("scale", x, constant=factor) if self._shape.scaled else x

    def _map(self, function, *inputs, constant=1.0):
        return self._add(op.Map, self._widths[inputs[0]], function, inputs, constant)

    def _add(self, kind, width, *fields, **named):
        self._operators.append(kind(self._layer, len(self._widths), *fields, **named))
        self._widths.append(width)
        return len(self._widths) - 1
