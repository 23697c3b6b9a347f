"""What only the cuda back end has: its cards, its memory, and the kernels that `forward` does not show."""

import mmap
from contextlib import closing
from ctypes import c_int32, c_uint64
from dataclasses import replace

import numpy as np
import pytest
from cuda.bindings import driver as cu

from strata_compile.codegen.build import build_target
from strata_compile.codegen.spec import choose_spec
from strata_compile.formats.catalogue import find_gpu
from strata_compile.formats.codings import CODINGS
from strata_compile.formats.slot import slot_matrices, to_slot
from strata_compile.runtime import InputError, StrataError, load
from strata_compile.runtime.cuda.cards import VisibleCard, match_card, visible_cards
from strata_compile.runtime.cuda.driver import Context, call
from strata_compile.runtime.cuda.module import Module, require_driver_for
from strata_compile.runtime.cuda.staging import Staging
from support.artifacts import geometry
from support.codings import HARD_CODINGS

CARDS = [
    VisibleCard(0, "RTX 4090", "sm_89", "GPU-a", 24 << 30),
    VisibleCard(1, "RTX 3060", "sm_86", "GPU-b", 12 << 30),
    VisibleCard(2, "RTX 3090", "sm_86", "GPU-c", 24 << 30),
    VisibleCard(3, "RTX 3090", "sm_86", "GPU-d", 24 << 30),
]


@pytest.mark.parametrize(("uuid", "ordinal"), [("GPU-d", 3), ("GPU-elsewhere", 2), (None, 2)])
def test_a_card_is_matched_by_uuid_else_by_architecture_and_memory(uuid, ordinal):
    assert match_card(replace(find_gpu("RTX 3090"), uuid=uuid), CARDS).ordinal == ordinal


def test_a_missing_card_is_named():
    with pytest.raises(InputError, match=r"RTX 5080 \(sm_120\), and this machine shows RTX 4090 \(sm_89\)"):
        match_card(find_gpu("RTX 5080"), CARDS)
    with pytest.raises(InputError, match="no NVIDIA driver or no visible card"):
        match_card(find_gpu("RTX 5080"), [])


def test_a_driver_of_an_earlier_major_version_is_refused():
    require_driver_for((13, 5), 13000)
    with pytest.raises(InputError, match=r"NVRTC 13\.0, and the driver is for CUDA 12\.8.*\n.*cu12"):
        require_driver_for((13, 0), 12080)


def test_an_artifact_for_two_cards_is_refused(small):
    with pytest.raises(InputError, match="planned for 2 cards"):
        load(small.artifact(9, 6), backend="cuda")


@pytest.fixture
def context():
    with closing(Context(0)) as opened, opened:
        yield opened


def pinned(context, size):
    pages = mmap.mmap(-1, size + mmap.PAGESIZE, access=mmap.ACCESS_COPY)
    return np.frombuffer(pages, np.uint8), context.pin(pages)


def module_for(context, model):
    target = build_target(choose_spec(model, visible_cards()[0].arch))
    return Module(context, target.cubin, target.launches.kernels), target.launches


@pytest.mark.gpu
@pytest.mark.parametrize("types", [("Q6_K", "F16", "Q2_0"), ("MXFP4", "Q3_K", "Q5_1")])
def test_fill_reads_sources_of_any_alignment(context, monkeypatch, types):
    for coding in HARD_CODINGS:
        monkeypatch.setitem(CODINGS, coding.name, coding)
    model = geometry(2816, 64, 1, [types])
    module, launches = module_for(context, model)
    matrices, blob_bytes = slot_matrices(model, model.layers[0]), model.layers[0].blob_bytes
    (source, source_at), (slot, slot_at) = pinned(context, blob_bytes), pinned(context, blob_bytes)
    job, job_at = pinned(context, 32)
    source[:] = np.random.default_rng(0).integers(0, 256, len(source))
    for skew in range(16):
        job.view(np.uint64)[:4] = [*(source_at + skew + matrix.offset for matrix in matrices), slot_at]
        module.launch(launches.kinds[0].fill, 0, c_uint64(job_at), c_int32(1))
        call(cu.cuCtxSynchronize)
        expected = to_slot(matrices, [source[skew:][matrix.span] for matrix in matrices])
        np.testing.assert_array_equal(slot[:blob_bytes], expected)
        assert not slot[blob_bytes:].any()


@pytest.mark.gpu
def test_peer_store_copies_and_counts_inside_a_graph(context, small):
    module, launches = module_for(context, small.model)
    size, stream = 8 * 51_216, context.stream()
    (target, target_at), (arrived, arrived_at) = pinned(context, size), pinned(context, 4)
    source, sender = context.allocate(size), context.allocate(8)
    call(cu.cuMemsetD32, sender, 0, 2)
    arguments = [c_uint64(value) for value in (target_at, source, size // 16, sender, arrived_at)]
    graph = context.graph(stream, lambda: module.launch(launches.peer_store, stream, *arguments))
    for sequence in range(1, 4):
        data = np.random.default_rng(sequence).integers(0, 256, size, np.uint8)
        call(cu.cuMemcpyHtoD, source, data.ctypes.data, size)
        call(cu.cuCtxSynchronize)
        call(cu.cuGraphLaunch, graph, stream)
        call(cu.cuStreamSynchronize, stream)
        np.testing.assert_array_equal(target[:size], data)
        assert not target[size:].any()
        assert arrived.view(np.uint32)[0] == sequence


@pytest.mark.gpu
def test_close_and_a_failed_load_free_everything(context, small, monkeypatch):
    def use():
        with load(small.artifact(12), backend="cuda") as experts:
            arguments = [experts.buffer(array) for array in small.tokens(2)]
            with experts.capture() as graph:
                experts.forward(1, *arguments, out=arguments[0])
            graph.replay()

    def fail(*_arguments):
        raise StrataError("the disk went away")

    use()
    free = call(cu.cuMemGetInfo)[0]
    for _ in range(10):
        use()
    monkeypatch.setattr(Staging, "put", fail)
    for _ in range(10):
        with pytest.raises(StrataError, match="the disk went away"):
            use()
    assert call(cu.cuMemGetInfo)[0] >= free
    assert int(call(cu.cuCtxGetCurrent)) == int(context._handle)
