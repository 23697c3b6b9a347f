"""The emulator itself: a kernel's test means something only if it fails when the kernel is wrong."""

from contextlib import closing
from ctypes import c_uint64

import numpy as np
import pytest

from strata_compile.codegen import build
from strata_compile.codegen.render import environment
from strata_compile.formats.kernels.launch import Kernel
from strata_compile.formats.kernels.program import DenseKernel
from strata_compile.runtime.cuda.device.cards import visible_cards
from strata_compile.runtime.cuda.device.context import Context
from strata_compile.runtime.cuda.device.stream import Stream
from strata_compile.runtime.tensors.view import View
from support.artifacts import ModelInMemory
from support.calls import assert_right
from support.emulator.declarations import lines_used_by
from support.stand_in.errors import MisuseError
from support.stand_in.machines import devices_like_the_card_at_hand
from support.stand_in.memory import POISON

POISONED = POISON * 0x01010101
SHARED_BYTES = 1024


@pytest.fixture
def driver(stand_in):
    installed = stand_in(devices_like_the_card_at_hand(1))
    yield installed
    installed.misuses.clear()


def run(body, words=None, *, threads=64, blocks=1, launches=1):
    """A kernel with that body, and `words` after it has run. Launches after the first are early."""
    card, words = visible_cards()[0], np.zeros(64, np.uint32) if words is None else words
    source = f"""#define ARCH {card.arch[3:]}
{environment().globals["verbatim"]("common/ptx.cuh")}
KERNEL({threads}) tried(unsigned* words, size_t launch) {{
    const unsigned t = threadIdx.x;
    uint4* chunks = dynamic_shared();
    unsigned* shared = (unsigned*)chunks;
    {body}
}}"""
    compiled = DenseKernel("tried", (), threads, 0, source, build.compile_cached(source, card.arch).cubin)
    kernel = Kernel("tried", blocks, threads, SHARED_BYTES)
    with closing(Context(card)) as context:
        stream, address = Stream.open(context, compiled.cubin, [kernel]), context.allocate(words.nbytes)
        stream.upload(address, words)
        for launch in range(launches):
            stream.launch(kernel, c_uint64(address), c_uint64(launch), early=launch > 0)
        return stream.download(View.packed(address, (words.nbytes,), "uint8", None, None)).view(np.uint32)


def needs(arch):
    if int(visible_cards()[0].arch[3:]) < arch:
        pytest.skip(f"it needs sm_{arch}")


def test_a_kernel_is_compiled_with_all_that_it_uses_and_no_more():
    source = """#define ARCH 90
constexpr int A = 1, B = 2;
constexpr int UNUSED = 3;
template <int N> INLINE int twice(int x) { return x * B; }
template <> INLINE int twice<0>(int x) {
    return 0;  // and not UNUSED }
}
INLINE float4 operator+(float4 a, float4 b) { return a; }
KERNEL(32) other(int* y) { *y = UNUSED; }
KERNEL(32) wanted(int* y) { *y = twice<0>(*y); }"""
    assert [number for number, _ in lines_used_by(source, "wanted")] == [1, 2, 4, 5, 6, 7, 8, 10]


# The product's own kernels, with one thing spoilt

BARRIER = "__syncthreads();\n        if (own.warp == 0) own.finish"
WAIT = "wait_for_previous_kernel();\n\n    float next_addend"
SPOILT = {
    "a dropped barrier": (1, BARRIER, "if (own.warp == 0) own.finish", "no barrier parts"),
    "a dropped barrier of a warp": (20, "__syncwarp();", "", "no barrier parts"),
    "a copy that is not awaited": (20, "await_copies<T::STAGES - 2>();", "", "tokens: "),
    "a dropped wait": (1, WAIT, "float next_addend", "this read against gate_up"),
    "a wrong index": (1, "weights[k], value)", "weights[0], value)", "tokens: "),
    "a wrong index of a fragment": (20, "threadIdx.x / 8 % 2", "threadIdx.x / 16", "tokens: "),
    "an index beyond a buffer": (
        1,
        "call.y.at(token, first_row + t)",
        "call.y.at(token, first_row + t) + (1ull << 46)",
        "no allocation",
    ),
}


@pytest.mark.parametrize("name", SPOILT)
def test_a_spoilt_kernel_fails_a_test_that_the_right_one_passes(driver, name):
    needs(90)
    tokens, right, wrong, message = SPOILT[name]
    model = ModelInMemory(hidden=64, ffn=32, experts=8, top_k=2, layers=[("Q8_0",) * 3])
    arrays = model.tokens(tokens)

    def check():
        with model.load("cuda") as experts:
            assert_right(experts.forward(0, *arrays), model.reference(0, *arrays))

    check()
    assert model.target().source.count(right)
    driver.edit_source = lambda source: source.replace(right, wrong)
    with pytest.raises(AssertionError, match=message):
        check()


# CUDA's rules

FAULTS = {
    "shared[t] = t; words[t] = shared[t ^ 32];": "no barrier parts",
    "shared[t] = t; __syncwarp(); words[t] = shared[t ^ 32];": "no barrier parts",
    "__shared__ unsigned last; last = t; __syncthreads(); words[t] = last;": "no barrier parts this write",
    "shared[256] = t;": "overruns its shared memory",
    "__shared__ unsigned few[32]; few[t] = t; __syncthreads(); words[t] = few[t / 2];": "overruns its shared",
    "words[t + 1] = t;": "an access runs beyond 256 bytes of device memory",
    "if (t == 0) *(uint4*)words = load_once((const char*)words + 24);": "16 bytes is misaligned",
    "if (t % 2) __syncthreads(); else __syncwarp();": "wait for each other at different barriers",
    "if (t % 2) __syncwarp(); else words[t] = __shfl_sync(~0u, t, 0);": "meet in different instructions",
}


@pytest.mark.parametrize("body", FAULTS)
def test_a_fault_is_named_with_its_line(driver, body):
    with pytest.raises(MisuseError, match=FAULTS[body]) as raised:
        run(body)
    assert body in str(raised.value)


def test_every_block_finds_its_shared_memory_poisoned(driver):
    body = """__shared__ unsigned fixed[1];
    words[blockIdx.x] = fixed[0], words[2 + blockIdx.x] = shared[0];
    __syncthreads(), fixed[0] = shared[0] = 0;"""
    assert run(body, threads=1, blocks=2)[:4].tolist() == [POISONED] * 4


def test_threads_and_blocks_run_in_both_orders(driver):
    firsts = {
        run("words[1 + atomicAdd(words, 1)] = 10 * blockIdx.x + t;", threads=3, blocks=3)[1]
        for _ in range(30)
    }
    assert firsts == {0, 2, 20, 22}


def test_a_copy_lands_only_at_the_wait_for_its_group(driver):
    needs(80)
    body = """shared[0] = shared[4] = 0;
    for (int i = 0; i < 2; i++) copy_chunk(chunks + i, words + 4 * i), commit_copies();
    words[8] = shared[0], await_copies<1>();
    words[9] = shared[0], words[10] = shared[4], await_copies<0>();
    words[11] = shared[4];"""
    assert run(body, np.arange(1, 13, dtype=np.uint32), threads=1)[8:].tolist() == [POISONED, 1, POISONED, 5]


@pytest.mark.parametrize("waits_first", [True, False])
def test_before_its_wait_a_kernel_may_read_only_what_has_surely_ended(driver, waits_first):
    """The third launch reads what the first wrote. Only the second's wait can make that safe."""
    needs(90)
    calls = ["wait_for_previous_kernel();", "let_next_kernel_start();"][:: 1 if waits_first else -1]
    body = f"if (launch == 2) words[1] = words[0]; {' '.join(calls)} if (launch == 0) words[0] = 7;"
    if waits_first:
        assert run(body, threads=1, launches=3)[1] == 7
    else:
        with pytest.raises(MisuseError, match="nothing orders this read against tried's"):
            run(body, threads=1, launches=3)


# Instructions. These run on a GPU too, which holds the twins to the hardware.

LANES = np.arange(32)[:, None]
GROUP, THREAD = LANES >> 2, LANES % 4
# The PTX ISA's formulas for the row and column of a lane's i-th element of A, and the row of its i-th of B.
FRAGMENTS = {
    "m8n8k16_s8": lambda i: (GROUP + 0 * i, THREAD * 4 + i, THREAD * 4 + i),
    "m16n8k16_s8": lambda i: (GROUP + 8 * (i >= 4), THREAD * 4 + (i & 3), THREAD * 4 + i),
    "m16n8k32_s8": lambda i: (
        GROUP + 8 * (i % 8 >= 4),
        THREAD * 4 + (i & 3) + 16 * (i >= 8),
        THREAD * 4 + (i & 3) + 16 * (i >= 4),
    ),
    "m16n8k8_f16": lambda i: (GROUP + 8 * (i >= 2), THREAD * 2 + (i & 1), THREAD * 2 + i),
    "m16n8k16_f16": lambda i: (
        GROUP + 8 * (i % 4 >= 2),
        THREAD * 2 + (i & 1) + 8 * (i >= 4),
        THREAD * 2 + (i & 1) + 8 * (i >= 2),
    ),
}
FRAGMENTS["m16n8k16_bf16"] = FRAGMENTS["m16n8k16_f16"]
STORED = {
    "s8": lambda values: values.astype(np.int8, order="C"),
    "f16": lambda values: values.astype(np.float16, order="C"),
    "bf16": lambda values: (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16, order="C"),
}


@pytest.mark.parametrize("name", FRAGMENTS)
def test_mma_multiplies_the_matrices_that_its_fragments_stand_for(card, name):
    shape, type_name = name.split("_")
    (m, k), sum_type = map(int, shape[1:].split("n8k")), np.int32 if type_name == "s8" else np.float32
    needs(75 if m * k == 128 else 80)
    a, b, c = (
        np.random.default_rng(n).integers(-128, 128, size) for n, size in enumerate([(m, k), (k, 8), (m, 8)])
    )
    a_rows, a_columns, b_rows = FRAGMENTS[name](np.arange(m * k // 32))
    of_sums = GROUP + 8 * (np.arange(m // 4) >= 2), THREAD * 2 + (np.arange(m // 4) & 1)
    parts = STORED[type_name](a[a_rows, a_columns]), STORED[type_name](b[b_rows[:, : k // 4], GROUP])
    words = np.zeros((32, 3, 4), np.uint32)
    for n, part in enumerate([*parts, c[of_sums].astype(sum_type, order="C")]):
        words[:, n, : part[0].nbytes // 4] = part.view(np.uint32)

    operands = "d[0], d[1], own[0], own[4]" if m == 8 else "d, own, own + 4"
    body = f"""unsigned* own = words + 12 * t;
    auto& d = *({"int" if type_name == "s8" else "float"} (*)[4])(own + 8);
    mma_{name}({operands});"""
    sums = run(body, words, threads=32).view(sum_type).reshape(32, 3, 4)[:, 2, : m // 4]
    np.testing.assert_array_equal(sums, (a @ b + c)[of_sums])


@pytest.mark.parametrize("form", ["x2", "x4", "x4_trans"])
def test_ldmatrix_deals_out_the_rows_that_its_lanes_name(card, form):
    needs(75)
    count, rows = int(form[1]), np.arange(256, dtype=np.uint16).reshape(32, 8)
    body = f"""unsigned got[{count}];
    chunks[t] = ((const uint4*)words)[t], __syncwarp();
    ldmatrix_{form}(got, chunks + t * 5 % 32);
    for (int i = 0; i < {count}; i++) words[32 * i + t] = got[i];"""
    matrices = rows[np.arange(32) * 5 % 32].reshape(4, 8, 8)[:count]
    got = run(body, rows, threads=32).view(np.uint16).reshape(4, 8, 8)[:count]
    np.testing.assert_array_equal(got, matrices.swapaxes(1, 2) if "trans" in form else matrices)
