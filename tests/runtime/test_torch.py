import numpy as np
import pytest

from strata_compile.runtime import InputError, load

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.torch


def tensors(small, tokens, device, dtype=torch.float32, seed=0):
    x, ids, routing = (torch.from_numpy(array).to(device) for array in small.tokens(tokens, seed))
    return x.to(dtype), ids.long(), routing.to(dtype)


def through_numpy(experts, layer, x, ids, routing):
    arrays = x.float().cpu().numpy(), ids.cpu().numpy(), routing.float().cpu().numpy()
    return torch.from_numpy(experts.forward(layer, *arrays)).to(x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_result_is_a_tensor_like_x(small, backend, dtype):
    with load(small.artifact(12), backend=backend) as experts:
        for device in {"cpu", backend}:
            arguments = tensors(small, 70, device, dtype)
            torch.testing.assert_close(
                experts.forward(1, *arguments), through_numpy(experts, 1, *arguments), rtol=0, atol=0
            )


def test_rows_may_be_slices_of_wider_tensors(small, backend):
    arguments = tensors(small, 70, backend)
    sliced = [torch.cat([tensor, tensor], 1)[:, tensor.shape[1] :] for tensor in arguments]
    wide = torch.zeros(70, 1024, device=backend)
    with load(small.artifact(), backend=backend) as experts:
        experts.forward(1, *sliced, out=wide[:, :512])
        assert torch.equal(wide[:, :512], experts.forward(1, *arguments))
    assert not wide[:, 512:].any()


def test_torch_shares_a_buffers_memory(small, backend):
    with load(small.artifact(), backend=backend) as experts:
        buffer = experts.buffer(np.ones((2, 3)), "bfloat16")
        torch.from_dlpack(buffer).mul_(3)
        assert buffer.read().tolist() == [[3] * 3] * 2


def test_a_tensor_that_needs_gradients_is_refused(small):
    x, ids, routing = tensors(small, 1, "cpu")
    with (
        load(small.artifact(), backend="cpu") as experts,
        pytest.raises(InputError, match=r"x cannot.*detach"),
    ):
        experts.forward(1, x.requires_grad_(), ids, routing)


@pytest.mark.gpu
@pytest.mark.parametrize("slots", [None, 12])
@pytest.mark.parametrize("tokens", [1, 5])
def test_forward_replays_inside_a_torch_graph(small, slots, tokens):
    x, ids, routing = static = tensors(small, tokens, "cuda", torch.bfloat16)
    graph = torch.cuda.CUDAGraph()
    with load(small.artifact(slots), backend="cuda") as experts:
        with torch.cuda.graph(graph):
            hidden = x
            for layer in experts.layers:
                y = torch.empty_like(x)
                experts.forward(layer, hidden, ids, routing, out=y, stream=torch.cuda.current_stream())
                hidden = hidden + y

        for seed in range(1, 20):
            for tensor, fresh in zip(
                static, tensors(small, tokens, "cuda", torch.bfloat16, seed), strict=True
            ):
                tensor.copy_(fresh)
            graph.replay()
            experts.check()
            expected = x
            for layer in experts.layers:
                expected = expected + through_numpy(experts, layer, expected, ids, routing)
            assert torch.equal(hidden, expected)


@pytest.mark.gpu
def test_dropping_an_earlier_result_does_not_spoil_a_capture(small):
    arguments, graph = tensors(small, 1, "cuda"), torch.cuda.CUDAGraph()
    with load(small.artifact(), backend="cuda") as experts:
        y = experts.forward(1, *arguments)
        expected = y.clone()
        with torch.cuda.graph(graph):
            y = experts.forward(1, *arguments, out=torch.empty_like(y), stream=torch.cuda.current_stream())
        graph.replay()
        assert torch.equal(y, expected)


@pytest.mark.gpu
def test_tensors_that_kernels_cannot_read_are_refused(small):
    x, ids, routing = tensors(small, 2, "cuda")
    with load(small.artifact(), backend="cuda") as experts:
        with pytest.raises(InputError, match="x must have contiguous rows"):
            experts.forward(1, x.T.contiguous().T, ids, routing)
        with pytest.raises(InputError, match="multiple of 16 bytes"):
            experts.forward(1, torch.zeros(2, 513, device="cuda")[:, 1:], ids, routing)
        with pytest.raises(InputError, match="ids is on the host and x on CUDA device 0"):
            experts.forward(1, x, ids.cpu(), routing)
        with pytest.raises(InputError, match="must be on the card"):
            experts.forward(1, x.cpu(), ids.cpu(), routing.cpu(), out=x.cpu(), stream=0)
    with (
        load(small.artifact(), backend="cpu") as experts,
        pytest.raises(InputError, match="layer 1 runs on the host"),
    ):
        experts.forward(1, x, ids, routing)
