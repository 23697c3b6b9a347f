"""How a card streams a prompt's misses past its cache, and the memory that it takes."""

from itertools import product

import numpy as np
import pytest

from strata_compile.formats.kernels.form import Form
from strata_compile.formats.machine import Host
from strata_compile.runtime.cuda.device.stream import Stream
from strata_compile.runtime.residency import needed_bytes
from support.artifacts import SMALL, ModelInMemory
from support.calls import assert_right, in_calls_of
from support.layouts import LAYOUTS
from support.stand_in.errors import MisuseError
from support.stand_in.machines import devices_like_the_card_at_hand


def test_a_prompt_changes_no_slot_and_no_score(card):
    model = ModelInMemory(**SMALL)
    with model.load(card, 12) as experts:

        def state():
            backend = experts.session.backend
            records = backend._table(0, 1)[["slot", "fast", "slow", "prior"]].tolist()
            return records, [slot.memory.read().tobytes() for slot in backend.slots(model.model.layers[0])]

        loaded = state()
        in_calls_of(1, experts, 1, *model.tokens(4))
        decoded = state()
        experts.forward(1, *model.tokens(40))
        assert state() == decoded != loaded


@pytest.mark.filterwarnings("ignore:Only .* could be pinned")
@pytest.mark.parametrize(("pinned", "cpu_share"), [(5, 0), (24, 1), (24, 0.5)])
@pytest.mark.stand_in_sweep(pinned=[5])
def test_in_a_prompt_the_cpu_takes_only_what_is_not_pinned(card, monkeypatch, pinned, cpu_share):
    monkeypatch.setenv("STRATA_CPU_THREADS", "2")
    model = ModelInMemory(**SMALL, chunk_tokens=512)
    host = Host(pinnable_bytes=pinned * model.model.largest_slot_bytes)
    arrays = model.tokens(300)  # more than the CPU is asked for at once
    with model.load(card, 12, host=host, cpu_share=cpu_share) as experts:
        for layer in experts.layers:
            assert_right(experts.forward(layer, *arrays), model.reference(layer, *arrays))
        usage = experts.usage()
    misses, by_cpu, fetched = np.sum(
        [(use.misses, use.cpu_misses, use.fetched_bytes) for use in usage], axis=0
    )
    assert (by_cpu > 0, by_cpu < misses, fetched > 0) == (cpu_share != 0.5, cpu_share < 1, cpu_share < 1)


@pytest.mark.parametrize("top_k", [1, 2])
@pytest.mark.sweep(top_k=[2])
def test_the_stand_in_notices_the_loss_of_any_wait_between_fills_and_products(stand_in, monkeypatch, top_k):
    driver, await_event = stand_in(devices_like_the_card_at_hand(1)), Stream.await_event
    model = ModelInMemory(hidden=64, ffn=32, experts=4, top_k=top_k, layers=[("Q8_0",) * 3])

    def run(lost):
        waits = []

        def forgetful(stream, event):
            waits.append(event)
            if len(waits) != lost:
                await_event(stream, event)

        with model.load("cuda", 0) as experts, monkeypatch.context() as patch:
            patch.setattr(Stream, "await_event", forgetful)
            experts.forward(0, *model.tokens(30))
            driver.work.wait_for(list(driver.work.pending))  # a fill that nothing awaited may be left
        return len(waits)

    waits = run(None)
    assert waits > 4
    for lost in range(1, waits + 1):
        with pytest.raises(MisuseError):
            run(lost)
    driver.misuses.clear()


@pytest.mark.parametrize("layout", ["one card", "pair with misses", "three stages"])
@pytest.mark.exhaustive
def test_a_card_takes_the_memory_that_the_plan_counts_and_its_biases_serve(stand_in, layout):
    driver, (slot_limits, options) = stand_in(devices_like_the_card_at_hand(3)), LAYOUTS[layout]
    layers = [("Q4_0", "F16", "Q8_0"), (None, "Q8_0", "F16"), ("Q8_0",) * 3]
    forms = [Form(biased=True), Form("relu2", biased=True), Form()]
    model = ModelInMemory(
        hidden=64, ffn=32, experts=12, top_k=3, layers=layers, form=forms, chunk_tokens=4096
    )
    with model.load("cuda", *slot_limits, **options) as experts:
        for card, device in zip(model.plan(*slot_limits, **options).cards, driver.devices, strict=False):
            counted = sum(card.reserves.get(name, 0) for name in ("scratch", "biases", "hand-off"))
            taken = device.memory_bytes - driver.memory.free_bytes(device)
            assert taken == counted + needed_bytes(model.model, card)
        arrays = model.tokens(12)
        for layer, count in product(experts.layers, (1, 4, 12)):
            assert_right(in_calls_of(count, experts, layer, *arrays), model.reference(layer, *arrays))
