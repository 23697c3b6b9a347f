"""Measures the cost model's constants, by running generated experts through the real kernels."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import permutations

import numpy as np
from cuda.bindings import driver as cu

from strata_compile.cli.common.output import note
from strata_compile.codegen.build import build_target
from strata_compile.codegen.spec import choose_spec
from strata_compile.formats.artifact import Artifact, Target, architectures
from strata_compile.formats.errors import InputError
from strata_compile.formats.machine import LEAST_OPS_PER_S, Gpu, Host, Machine
from strata_compile.formats.manifest import Manifest
from strata_compile.formats.model import Model
from strata_compile.formats.models.generated.synthetic import RandomWeights, geometry
from strata_compile.planner.options import PlanOptions
from strata_compile.planner.plan import plan
from strata_compile.planner.timing.prompt_time import matrix_ops_per_s
from strata_compile.runtime.cpu.experts.pool import CpuPool
from strata_compile.runtime.cpu.host import threads_beside_caller
from strata_compile.runtime.cuda.device.cards import visible_cards
from strata_compile.runtime.cuda.device.context import Context
from strata_compile.runtime.cuda.device.driver import call
from strata_compile.runtime.cuda.device.stream import Stream
from strata_compile.runtime.cuda.transfers.link_timing import WINDOW, beside_copies, time_pair
from strata_compile.runtime.diagnostics.timing import LayerGraph
from strata_compile.runtime.experts import LoadedExperts
from strata_compile.runtime.loading import start

# Experts of 2 and 6 MB, which span today's models. Either layer is more than any card's L2 holds.
_TYPES = [("Q4_K", "Q4_K", "Q6_K")]
_TOP_K = 8
_SMALL, _LARGE = geometry(2048, 512, _TOP_K, _TYPES, 96), geometry(2048, 1536, _TOP_K, _TYPES, 32)
_FEW = replace(_SMALL, experts=_TOP_K)
_PROMPTED, _PROMPT_TOKENS = geometry(2048, 768, _TOP_K, _TYPES, 128), 2048  # a layer of Qwen3-30B
_BEYOND_L3 = replace(_LARGE, experts=128)
_RUNS, _PROMPT_CALLS = 7, 4
_LEAST_CPU_PART = 0.25  # of its rate, where the link alone nearly fills the memory's
_SENSELESS = "Its timings make no sense, so something else may be using it."


def measure(machine: Machine) -> Machine:
    """A card that cannot be measured keeps its nominal figures, with a note."""
    visible = {card.uuid for card in visible_cards()}
    gpus = dict(enumerate(machine.gpus))
    for position, gpu in gpus.items():
        try:
            if gpu.uuid not in visible:
                raise InputError("CUDA does not show it.")
            gpus[position] = _measure_card(gpu)
        except InputError as error:
            note(f"gpu{position} ({gpu.name}) keeps its nominal figures. {error}")

    measured = {position: gpu for position, gpu in gpus.items() if gpu.measured}
    if len(measured) > 1:
        direct = _direct_pairs(measured)
        for position, gpu in measured.items():
            other = next(candidate for candidate in measured if candidate != position)
            primary = replace(
                measured[other], max_experts=0, peer_access=(1,) * ((other, position) in direct)
            )
            peer = replace(gpu, hop_us=0, peer_access=(0,) * ((position, other) in direct))
            with _load(_SMALL, [primary, peer]) as experts:
                hop_us = _layer_us(experts) - _predicted_us(_SMALL, [replace(primary, hop_us=0), peer])
            reaches = tuple(receiver for sender, receiver in direct if sender == position)
            gpus[position] = replace(gpu, hop_us=_tenths(hop_us), peer_access=reaches)
    host = machine.host
    if measured:
        fastest = max(measured.values(), key=lambda gpu: gpu.link_bytes_per_s)
        host = replace(host, bandwidth_bytes_per_s=_cpu_rate(fastest))
    return Machine(host, tuple(gpus.values()))


def _measure_card(gpu: Gpu) -> Gpu:
    """Each rate and its latency are the line through two points."""
    with ThreadPoolExecutor() as pool:  # which fills the cache
        list(pool.map(partial(_target, arch=gpu.arch), (_PROMPTED, _SMALL, _LARGE, _FEW)))
    with _load(_SMALL, [gpu]) as small, _load(_LARGE, [gpu]) as large:
        small_us, large_us = _layer_us(small), _layer_us(large)
    blob_bytes = _SMALL.layers[0].blob_bytes
    bandwidth = _rate(_TOP_K * (_LARGE.layers[0].blob_bytes - blob_bytes), large_us - small_us)
    with _load(_FEW, [replace(gpu, max_experts=0)]) as missing:
        one_us, all_us = _layer_us(missing, distinct=1, calls=8), _layer_us(missing, calls=8)
    link = _rate((_TOP_K - 1) * blob_bytes, all_us - one_us)
    layer_us = _tenths(small_us - _TOP_K * blob_bytes / bandwidth * 1e6)
    gpu = replace(gpu, bandwidth_bytes_per_s=bandwidth, link_bytes_per_s=link, layer_us=layer_us, miss_us=0)
    miss_us = _tenths(all_us - _predicted_us(_FEW, [replace(gpu, max_experts=0)]))
    gpu = replace(gpu, miss_us=miss_us, multiprocessors=_multiprocessors(gpu), measured=True)
    return replace(gpu, matrix_ops_per_s=_matrix_rate(gpu))


def _multiprocessors(gpu: Gpu) -> int:
    card = next(card for card in visible_cards() if card.uuid == gpu.uuid)
    if card.share and card.share.sms:
        return card.share.sms
    attribute = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
    return int(call(cu.cuDeviceGetAttribute, attribute, call(cu.cuDeviceGet, card.ordinal)))


def _matrix_rate(gpu: Gpu) -> int:
    """From a layer of a prompt, in one chunk."""
    model, rng = _PROMPTED, np.random.default_rng(0)
    tokens = min(_PROMPT_TOKENS, _plan(model, [gpu]).settings.chunk_tokens)
    x = rng.standard_normal((tokens, model.hidden), np.float32)
    ids = rng.random((_PROMPT_CALLS * tokens, model.experts)).argsort()[:, :_TOP_K].astype(np.int32)
    with _load(model, [gpu]) as experts:
        graph = LayerGraph(experts, [0] * _PROMPT_CALLS, x, np.full((tokens, _TOP_K), 1 / _TOP_K, np.float32))
        layer_us = float(np.median([graph.run(ids) for _ in range(_RUNS)]))
    if (ops_per_s := matrix_ops_per_s(model, gpu, tokens, layer_us)) is None:
        raise InputError(_SENSELESS)
    return max(int(float(f"{ops_per_s:.3g}")), LEAST_OPS_PER_S)


def _cpu_rate(gpu: Gpu) -> int:
    """What the CPU adds to that card's link. Both read the host's memory, so each slows the other."""
    model, card = _BEYOND_L3, next(card for card in visible_cards() if card.uuid == gpu.uuid)
    x = np.random.default_rng(0).standard_normal((1, model.hidden), np.float32)

    def bytes_per_s() -> float:
        """Two experts at a time, as misses come, on the threads that the cuda back end gives the pool."""
        seconds = []
        for first in list(range(0, model.experts, 2)) * 3:
            ids = np.array([[first, first + 1] + [-1] * (_TOP_K - 2)], np.int32)
            begun = time.perf_counter()
            pool.compute(0, x, ids)
            seconds.append(time.perf_counter() - begun)
        return 2 * model.layers[0].blob_bytes / float(np.median(seconds))

    with closing(CpuPool(RandomWeights(model, apart=True), threads_beside_caller())) as pool:
        cpu, link = beside_copies(card, bytes_per_s)
    return _rate(int(max(cpu - max(gpu.link_bytes_per_s - link, 0), _LEAST_CPU_PART * cpu)), 1e6)


def _direct_pairs(gpus: dict[int, Gpu]) -> list[tuple[int, int]]:
    """Where peer access delivers the right bytes by both its transports, and beats the host."""
    cards, pairs = {card.uuid: card for card in visible_cards()}, []
    with ExitStack() as stack:
        streams, launches = {}, {}
        for position, gpu in gpus.items():
            target = _target(_FEW, gpu.arch)
            context = stack.enter_context(closing(Context(cards[str(gpu.uuid)])))
            launches[position] = target.launches
            streams[position] = Stream.open(context, target.cubin, target.launches.kernels)
        for sender, receiver in permutations(gpus, 2):
            timing = time_pair(streams[sender], streams[receiver], launches[sender], (WINDOW,))
            store_us, host_us = timing.us("peer store", WINDOW), timing.us("host, copy kernels", WINDOW)
            if store_us and timing.us("peer memcpy", WINDOW) and store_us < (host_us or np.inf):
                pairs.append((sender, receiver))
    return pairs


def _plan(model: Model, gpus: Sequence[Gpu]) -> Manifest:
    room = model.experts * model.largest_slot_bytes
    machine = Machine(Host(), tuple(replace(gpu, expert_budget_bytes=room) for gpu in gpus))
    return plan(model, machine, options=PlanOptions(policy="capacity-aware", static=True, cpu_share=0))


def _predicted_us(model: Model, gpus: Sequence[Gpu]) -> float:
    """A latency is what the cost model, with that latency at zero, leaves unexplained."""
    return _plan(model, gpus).prediction.times.expert_us


def _target(model: Model, arch: str) -> Target:
    """The kernels for prompts take longest to compile, so only the model that needs them has them."""
    spec = choose_spec(model, arch)
    if model is _PROMPTED:
        return build_target(spec)
    return build_target(replace(spec, kinds=tuple(replace(kind, tilings=()) for kind in spec.kinds)))


def _load(model: Model, gpus: Sequence[Gpu]) -> LoadedExperts:
    manifest = _plan(model, gpus)
    targets = tuple(_target(model, arch) for arch in architectures(manifest))
    return start("cuda", Artifact(manifest, targets), RandomWeights(model), strict=True)


def _layer_us(experts: LoadedExperts, distinct: int = _TOP_K, calls: int = 96) -> float:
    """The calls go through the experts in turn, so each has left the cache before it comes again."""
    x = np.random.default_rng(0).standard_normal((1, experts.hidden), np.float32)
    graph = LayerGraph(experts, [0] * calls, x, np.full((1, _TOP_K), 1 / _TOP_K, np.float32))
    ids = (np.arange(calls)[:, None] * distinct + np.arange(_TOP_K) % distinct) % experts.expert_count
    return float(np.median([graph.run(ids.astype(np.int32)) for _ in range(_RUNS)]))


def _rate(size_bytes: int, us: float) -> int:
    """Bytes per second, to three figures."""
    if us <= 0:
        raise InputError(_SENSELESS)
    return int(float(f"{size_bytes / us * 1e6:.3g}"))


def _tenths(us: float) -> float:
    return max(round(us, 1), 0.0)
