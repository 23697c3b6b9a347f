import threading
import tracemalloc
from collections import Counter
from contextlib import closing, contextmanager

import numpy as np
import psutil
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
pytestmark = pytest.mark.torch

from strata_compile.formats.models.source import open_weights  # noqa: E402
from strata_compile.formats.models.weights import Weights  # noqa: E402
from strata_compile.integrations.dense.opening import open_dense  # noqa: E402
from strata_compile.integrations.recorder import Recorder  # noqa: E402
from strata_compile.planner.plan import plan  # noqa: E402
from support.artifacts import machine_for  # noqa: E402
from support.tiny_models import plain, save_tiny  # noqa: E402

SEQUENCES = [np.random.default_rng(length).integers(3, 384, length).tolist() for length in (30, 1, 17, 24)]


@contextmanager
def recorder_of(folder):
    with closing(open_weights(str(folder))) as weights:
        manifest = plan(weights.model, machine_for())
        with closing(Recorder(manifest, weights, open_dense(str(folder)))) as recorder:
            yield recorder, weights


def routed_by_transformers(lm, ids):
    trace = {}
    hooks = [
        module.register_forward_pre_hook(lambda _, given, name=name: trace.update({name: given[1].numpy()}))
        for name, module in lm.named_modules()
        if name.endswith(".experts")
    ]
    with torch.no_grad():
        lm(torch.tensor([ids]))
    for hook in hooks:
        hook.remove()
    return {int(name.split(".")[2]): chosen for name, chosen in trace.items()}


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "gpt_oss", "qwen4_exp_text"])
def test_the_ids_are_those_of_transformers_router(family, tmp_path):
    reference = plain(save_tiny(family, tmp_path))
    with recorder_of(tmp_path) as (recorder, _):
        traces = list(recorder.record(SEQUENCES, pass_tokens=50))
    for ids, trace in zip(SEQUENCES, traces, strict=True):
        expected = routed_by_transformers(reference, ids)
        assert list(trace) == list(expected)
        np.testing.assert_array_equal(np.sort(list(trace.values())), np.sort(list(expected.values())))


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])  # the second's experts are converted
def test_one_layer_is_held_at_a_time_and_read_once(family, tmp_path, monkeypatch):
    save_tiny(family, tmp_path, num_hidden_layers=12, intermediate_size=512)
    reads, matrices, held = Counter(), Weights.matrices, []

    def measure(_tokens):
        maps = psutil.Process().memory_maps()
        mapped = sum(each.rss for each in maps if each.path.startswith(str(tmp_path)))
        held.append(mapped + tracemalloc.get_traced_memory()[0])

    with recorder_of(tmp_path) as (recorder, weights):
        assert weights.converted == (family == "gpt_oss")
        list(recorder.record([[5]], 1))  # which imports and compiles
        monkeypatch.setattr(Weights, "matrices", lambda *call: reads.update([call[1:]]) or matrices(*call))
        tracemalloc.start()
        try:
            measure(0)
            list(recorder.record(SEQUENCES[::2], 1000, measure))
        finally:
            tracemalloc.stop()
    layer_bytes = weights.model.layers[0].blob_bytes * weights.model.experts
    assert len(reads) > 8 * weights.model.experts
    assert set(reads.values()) == {1}
    assert layer_bytes / 2 < max(held) - held[0] < 3 * layer_bytes


def test_an_interruption_leaves_no_thread(tmp_path):
    def interrupt(_tokens):
        raise KeyboardInterrupt

    with recorder_of(save_tiny("mixtral", tmp_path)) as (recorder, _):
        before = threading.active_count()
        with pytest.raises(KeyboardInterrupt):
            list(recorder.record(SEQUENCES, 1000, interrupt))
        assert threading.active_count() == before


def test_dynamic_rope_scales_each_sequence_by_its_own_length(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 10000.0, "factor": 16.0}
    save_tiny("qwen3_moe", tmp_path, max_position_embeddings=16, rope_parameters=rope)
    sequences = [SEQUENCES[0], SEQUENCES[2]]
    with recorder_of(tmp_path) as (recorder, _):
        traces = list(recorder.record(sequences, pass_tokens=50))
    for ids, trace in zip(sequences, traces, strict=True):
        expected = routed_by_transformers(plain(tmp_path), ids)
        np.testing.assert_array_equal(np.sort(list(trace.values())), np.sort(list(expected.values())))
