"""The interface, which is the same on both back ends."""

import gc
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from strata_compile.runtime import Buffer, InputError, StrataError, load
from strata_compile.runtime.tensors.dlpack import NO_ORDERING, import_view
from support.artifacts import GeneratedModel, build_for


@pytest.fixture(scope="module", params=[None, 12], ids=["resident", "half"])
def experts(small, backend, request):
    with load(small.artifact(request.param), backend=backend) as loaded:
        yield loaded


def test_it_describes_the_model(experts, backend):
    assert (experts.backend, experts.layers) == (backend, (1, 2))
    assert (experts.hidden, experts.expert_count, experts.top_k) == (512, 12, 3)


def test_no_tokens_give_no_rows(small, experts):
    assert experts.forward(1, *small.tokens(0)).shape == (0, 512)
    assert experts.forward(1, *map(experts.buffer, small.tokens(0))).shape == (0, 512)


def test_numpy_arguments_may_be_float16_int64_and_strided(small, experts):
    x, ids, routing = small.tokens(70)
    x, routing = x.astype(np.float16), routing.astype(np.float16)
    y = experts.forward(1, np.asfortranarray(x)[::-1], ids.astype(np.int64)[::-1], routing[::-1])
    wide = experts.forward(1, x.astype(np.float32), ids, routing.astype(np.float32))
    np.testing.assert_array_equal(y[::-1], wide.astype(np.float16), strict=True)


@pytest.mark.parametrize(("dtype", "precision"), [("float32", 0), ("float16", 2**-11), ("bfloat16", 2**-8)])
@pytest.mark.parametrize("tokens", [1, 70])
def test_buffers_go_in_and_come_out(small, experts, dtype, precision, tokens):
    x, ids, routing = small.tokens(tokens)
    x, routing = experts.buffer(x, dtype), experts.buffer(routing, dtype)
    y = experts.forward(2, x, experts.buffer(ids, "int64"), routing)
    assert (type(y), y.dtype) == (Buffer, dtype)
    wide = experts.forward(2, x.read().astype(np.float32), ids, routing.read().astype(np.float32))
    np.testing.assert_allclose(y.read(), wide, rtol=precision, atol=precision * 2**-14)


def test_out_may_be_x(small, experts):
    x, ids, routing = small.tokens(70)
    buffer = experts.buffer(x)
    assert experts.forward(1, buffer, experts.buffer(ids), experts.buffer(routing), out=buffer) is buffer
    np.testing.assert_array_equal(buffer.read(), experts.forward(1, x, ids, routing))


@pytest.mark.parametrize("tokens", [1, 5])
def test_a_graph_replays_on_what_its_tensors_hold_now(small, experts, tokens):
    x, ids, routing = buffers = [experts.buffer(array) for array in small.tokens(tokens)]
    between, y = experts.buffer(np.zeros(x.shape), "float32"), experts.buffer(np.zeros(x.shape), "float32")
    with experts.capture() as graph:
        experts.forward(1, x, ids, routing, out=between)
        experts.forward(2, between, ids, routing, out=y)
    assert not y.read().any()
    del between
    gc.collect()

    for seed in range(1, 6):
        arrays = small.tokens(tokens, seed)
        for buffer, array in zip(buffers, arrays, strict=True):
            buffer.write(array)
        graph.replay()
        experts.check()
        np.testing.assert_array_equal(y.read(), experts.forward(2, experts.forward(1, *arrays), *arrays[1:]))


def test_a_failed_capture_leaves_the_experts_usable(small, experts):
    arrays = small.tokens(1)
    with pytest.raises(InputError, match="needs out="), experts.capture() as graph:
        experts.forward(1, *map(experts.buffer, arrays))
    with pytest.raises(StrataError, match="cannot be replayed"):
        graph.replay()
    assert experts.forward(1, *arrays).any()


@pytest.mark.parametrize(
    ("bad", "dtype"), [(12, "int32"), (-1, "int32"), (-1, "int64"), (2**32 + 1, "int64")]
)
@pytest.mark.parametrize("tokens", [1, 4])
def test_an_id_out_of_range_spoils_its_token_alone_and_is_reported(small, experts, bad, dtype, tokens):
    x, ids, routing = small.tokens(tokens)
    good = experts.forward(2, x, ids, routing)
    ids = ids.astype(dtype)
    ids[0, 1] = bad
    with pytest.raises(InputError, match="Layer 2 was given an expert id outside 0 to 11"):
        experts.forward(2, x, ids, routing)

    y = experts.buffer(x)
    with experts.capture() as graph:
        experts.forward(2, *map(experts.buffer, (x, ids, routing)), out=y)
    graph.replay()
    with pytest.raises(InputError, match="Layer 2"):
        experts.check()
    experts.check()
    assert np.isnan(y.read()[0]).all()
    np.testing.assert_array_equal(y.read()[1:], good[1:])


class Foreign:
    """It names a device, and then gives no capsule."""

    def __init__(self, device):
        self.__dlpack_device__, self.__dlpack__ = lambda: device, lambda: None


def only_dlpack(array):
    return SimpleNamespace(__dlpack_device__=array.__dlpack_device__, __dlpack__=array.__dlpack__)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layer": 0}, "Layer 0 has no experts.*numbered 1 to 2"),
        ({"x": np.zeros(512, np.float32)}, r"x must have the shape \[tokens, 512\], not \[512\]"),
        ({"x": np.zeros((2, 512))}, "x must be float32 or float16 or bfloat16, not float64"),
        ({"x": np.zeros((2, 512), ">f4")}, "not byte-swapped float32"),
        ({"x": [[0.0] * 512] * 2}, "x must be a NumPy array or a DLPack tensor, not list"),
        ({"ids": np.zeros((3, 3), np.int32)}, r"ids must have the shape \[2, 3\], not \[3, 3\]"),
        ({"ids": np.zeros((2, 3), np.uint8)}, "ids must be int32 or int64, not uint8"),
        ({"weights": np.zeros((2, 4), np.float32)}, r"weights must have the shape \[2, 3\]"),
        ({"out": np.zeros((1, 512), np.float32)}, r"out must have the shape \[2, 512\]"),
        ({"out": np.broadcast_to(np.float32(0), (2, 512))}, "out is read-only"),
        ({"out": only_dlpack(np.frombuffer(bytes(4096), np.float32).reshape(2, 512))}, "out is read-only"),
        ({"out": as_strided(np.zeros(600, np.float32), (2, 512), (16, 4))}, "its elements share memory"),
        ({"x": Foreign((7, 0))}, "x cannot be shared through DLPack: its device type is 7"),
        ({"ids": Foreign((1, 0))}, "ids cannot be shared through DLPack"),
        *(({"layer": bad}, "There is no layer") for bad in (True, np.True_, 1.0, "1", None, [1], -1, 3)),
        *(({"stream": bad}, "stream must be a CUDA stream") for bad in ("default", True, -1, 2**64)),
    ],
)
def test_a_bad_argument_is_named(small, experts, change, message):
    arguments = dict(zip(("layer", "x", "ids", "weights"), (1, *small.tokens(2)), strict=True))
    with pytest.raises(InputError, match=message):
        experts.forward(**arguments | change)


def test_out_may_lie_beside_an_input_but_not_across_one(small, experts):
    x, ids, routing = small.tokens(3)
    expected, both = experts.forward(np.int64(1), x, ids, routing), np.hstack([x, x])
    np.testing.assert_array_equal(
        experts.forward(1, both[:, :512], ids, routing, out=both[:, 512:]), expected
    )

    taller = np.vstack([x, x])
    for name, arguments, out in (
        ("x", (both[:, :512], ids, routing), both[:, 511:-1]),
        ("x", (taller[:3], ids, routing), taller[2:5]),
        ("x", (x, ids, routing), x[::-1]),
        ("x", (x, ids, routing), x.view(np.float16)[:, :512]),
        ("ids", (x, taller.view(np.int32)[:3, :3], routing), taller[:3]),
        ("weights", (x, ids, taller[:3, -3:]), taller[:3]),
    ):
        with pytest.raises(InputError, match=f"out overlaps {name}"):
            experts.forward(1, *arguments, out=out)

    on_card = import_view("x", experts.buffer(taller), NO_ORDERING)
    with pytest.raises(InputError, match="out overlaps x"):
        experts.forward(1, on_card.rows(0, 3), *map(experts.buffer, (ids, routing)), out=on_card.rows(1, 4))


def test_a_tensor_on_another_device_is_named(small, experts):
    x, ids, routing = (import_view("x", experts.buffer(each), NO_ORDERING) for each in small.tokens(1))
    with pytest.raises(InputError, match="x is on CUDA device 9, and layer 1 runs on"):
        experts.forward(1, replace(x, device=9), ids, routing)
    with pytest.raises(InputError, match="weights is on CUDA device 9 and x on"):
        experts.forward(1, x, ids, replace(routing, device=9))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[1], [2, 3]],), "what NumPy can make an array of"),
        (([1], 3.5), "and a dtype"),
        (([1.0],), "not float64"),
        ((["1"], "int32"), "real numbers, not str"),
        (([1j], "float32"), "real numbers, not complex"),
        (([np.nan], "int64"), "do not fit"),
    ],
)
def test_no_buffer_is_made_of_what_is_no_tensor(experts, arguments, message):
    with pytest.raises(InputError, match=message):
        experts.buffer(*arguments)


def test_a_buffer_refuses_what_it_cannot_hold(experts):
    buffer = experts.buffer(np.zeros((1, 3), np.int32))
    with pytest.raises(InputError, match=r"shape is \[1, 3\], not \[3\]"):
        buffer.write([1, 2, 3])
    with pytest.raises(InputError, match="do not fit"):
        buffer.write([[1, 2, 2**32]])


def test_a_buffer_takes_numpy_dtypes_and_is_never_passed_off_as_a_copy(experts):
    buffer = experts.buffer([[1.5]], np.float16)
    assert (buffer.dtype, buffer.read().tolist()) == ("float16", [[1.5]])
    with pytest.raises(BufferError):
        buffer.__dlpack__(copy=True)


def test_threads_take_turns(small, experts):
    inputs = [small.tokens(3, seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda arrays: experts.forward(1, *arrays), inputs))
    np.testing.assert_array_equal(results, [experts.forward(1, *arrays) for arrays in inputs])


def test_weights_that_moved_are_asked_for_and_found(small, tmp_path):
    first = shutil.copy(small.path, tmp_path / "first.gguf")
    artifact = build_for(first, tmp_path / "artifact")
    second = first.rename(tmp_path / "second.gguf")
    with pytest.raises(InputError, match=r"no longer at .*first\.gguf.*\n.*--model"):
        load(artifact, backend="cpu")
    with load(artifact, backend="cpu", model=second) as moved, load(small.artifact(), backend="cpu") as same:
        np.testing.assert_array_equal(moved.forward(1, *small.tokens(1)), same.forward(1, *small.tokens(1)))


def test_another_models_weights_are_refused(small, tmp_path):
    other = GeneratedModel(tmp_path, hidden=512, ffn=256, experts=12, top_k=3, layers=[("Q4_0",) * 3])
    with pytest.raises(InputError, match="not the model that the artifact was built for: its layers"):
        load(small.artifact(), backend="cpu", model=other.path)


def test_an_unknown_back_end_lists_the_known(small):
    with pytest.raises(InputError, match="Choose cuda or cpu"):
        load(small.artifact(), backend="gpu")
