import numpy as np
import pytest

from strata_compile.runtime import load
from strata_compile.runtime.diagnostics.reference import Accuracy
from strata_compile.runtime.diagnostics.verify import verify_layers


def faults(experts, weights):
    return [(report.layer, fault) for report in verify_layers(experts, weights) for fault in report.faults]


@pytest.mark.parametrize("byte", [0, 100_000, -1])
@pytest.mark.stand_in_sweep(byte=[-1])
def test_one_wrong_bit_in_a_slot_fails(small, backend, byte):
    if backend == "cpu":
        pytest.skip("it holds no copies")
    with load(small.artifact(12), backend=backend) as experts:
        assert faults(experts, small.weights) == []
        slot = experts.session.backend.slots(small.model.layers[-1])[-1]
        held = slot.memory.read()
        held[byte] ^= 1
        slot.memory.write(held)
        layer, fault = faults(experts, small.weights)[0]
    assert layer == 2
    assert f"expert {slot.expert} on gpu0 differs from the weights in 1 of" in fault
    assert fault.endswith(f"first at byte {byte % len(held):,}")


def test_outputs_that_are_half_a_percent_off_fail(small, monkeypatch):
    with load(small.artifact(), backend="cpu") as experts:
        forward = experts.forward
        monkeypatch.setattr(experts, "forward", lambda *arguments: forward(*arguments) * 1.005)
        found = faults(experts, small.weights)
    assert found == [(layer, "median error against int8 activations 0.005 exceeds 0.002") for layer in (1, 2)]


@pytest.mark.parametrize(
    ("figures", "count"),
    [
        ((0.02, 0.15, 0.002, True), 0),
        ((0.021, 0.151, 0.0021, True), 3),
        ((np.nan, np.nan, np.nan, True), 3),
        ((0.005, 0.005, 0.005, False), 0),
        ((0.001, 0.0051, 0.001, False), 1),
    ],
)
def test_the_error_bounds(figures, count):
    assert len(Accuracy(*figures).faults) == count
