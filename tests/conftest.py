import gc
import os
import re
import signal
import zlib
from contextlib import ExitStack

import pytest

from strata_compile.codegen import build
from strata_compile.codegen.dense import lowering
from strata_compile.runtime.cuda.device.cards import visible_cards
from support.uncompiled import uncompiled_if_supported

_HAS_GPU = bool(visible_cards())

# There the emulator runs the kernels. The `backend` and `card` fixtures give an H200, so the code is that
# of sm_90. A test picks an older card's code as on a GPU, with `RandomModel.load(backend, path="sm_75")` or a
# spec for that architecture. Or it makes its own cards: `stand_in(devices_for(gpu("RTX 3090")))`.
ALSO_ON_THE_STAND_IN = {
    "test_experts.py",
    "test_lifetime.py",
    "test_verify.py",
    "test_misses.py",
    "test_forms.py",
    "test_batches.py",
    "test_checkpoints.py",
    "test_whole_model.py",
    "test_flash_next.py",
    "test_recurrent.py",
    "test_summaries.py",
    "test_draft_layer.py",
    "test_drafts.py",
    "test_matches.py",
    "test_kv_cache_types.py",
    "test_released.py",
    "test_card_sampling.py",
    "test_decoder.py",
    "test_scheduler.py",
    "test_qwen4exp_against_transformers.py",
}


def pytest_configure(config):
    signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # a shell's background job starts with it ignored
    config.addinivalue_line("markers", "compiles: runs NVRTC even where there is no GPU")
    config.addinivalue_line("markers", "alone: needs the GPU to itself, and is skipped under xdist")
    config.addinivalue_line("markers", "sweep(**values): other values of these parameters are `exhaustive`")
    config.addinivalue_line("markers", "stand_in_sweep(**values): as `sweep`, but on the stand-in alone")
    if getattr(config.option, "numprocesses", None):  # the workers inherit these, and leave each other cores
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        os.environ.setdefault("STRATA_CPU_THREADS", "2")


def pytest_ignore_collect(collection_path, config):
    """A file is not imported if all its tests would be deselected: importing torch takes seconds."""
    terms = config.option.markexpr.split(" and ")
    if collection_path.match("test_*.py") and all(re.fullmatch(r"(not )?\w+", term) for term in terms):
        marks = re.findall(r"^pytestmark = \[?pytest\.mark\.(\w+)", collection_path.read_text("utf-8"), re.M)
        return any(f"not {mark}" in terms for mark in marks) or None
    return None


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks through all the modules and tests
    gc.set_threshold(50_000)  # and fewer collections walk through the fixtures


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Without a GPU only tests of compiling compile. This is a hook so as to cover fixtures of any scope."""
    with pytest.MonkeyPatch.context() as patch:
        if not (_HAS_GPU or item.path.parent.name == "codegen" or item.get_closest_marker("compiles")):
            for module in (build, lowering):
                patch.setattr(module, "compile_cached", uncompiled_if_supported)
        return (yield)


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        names = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
        if metafunc.definition.path.name in ALSO_ON_THE_STAND_IN:
            names.append("stand-in")
        metafunc.parametrize("backend", names, indirect=True, scope="module")
    if "card" in metafunc.fixturenames:
        # On the stand-in, the tests of the kernels' variants show little and take minutes.
        marks = [pytest.mark.exhaustive] * (metafunc.definition.path.name == "test_kernels.py")
        cards = [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("stand-in", marks=marks)]
        metafunc.parametrize("card", cards, indirect=True)


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        on_the_stand_in = item.iter_markers("stand_in_sweep") if "stand-in" in item.name else ()
        for sweep in (*item.iter_markers("sweep"), *on_the_stand_in):
            if any(item.callspec.params[name] not in values for name, values in sweep.kwargs.items()):
                item.add_marker(pytest.mark.exhaustive)
        if item.get_closest_marker("gpu") and not _HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="no GPU"))
        elif item.get_closest_marker("alone") and "PYTEST_XDIST_WORKER" in os.environ:
            item.add_marker(pytest.mark.skip(reason="it needs the GPU to itself: run `-m alone` without -n"))


@pytest.fixture(scope="session", autouse=True)
def _own_kernel_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache. The workers of xdist share one."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "kernel-cache"
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(os.environ, "STRATA_CACHE_DIR", str(folder))
        yield


@pytest.fixture
def windows_from_five_tokens(monkeypatch):
    """As for large experts, so that both kinds of kernel run. A test's small ones would always go apart."""
    monkeypatch.setattr("strata_compile.runtime.cuda.experts.few_rows._LARGE_EXPERT_BYTES", 0)


@pytest.fixture(scope="module")
def backend(request):
    if request.param != "stand-in":
        yield request.param
        return
    from support.stand_in.driver import Driver
    from support.stand_in.install import installed
    from support.stand_in.machines import devices_like_the_card_at_hand

    with installed(Driver(devices_like_the_card_at_hand(1))):
        yield "cuda"


@pytest.fixture
def card(request, stand_in):
    """The cuda back end's name, on a GPU or on the stand-in. Not for a module that uses `backend`."""
    from support.stand_in.machines import devices_like_the_card_at_hand

    if request.param == "stand-in":
        stand_in(devices_like_the_card_at_hand(1))
    return "cuda"


@pytest.fixture
def stand_in(request):
    """Takes a `Driver`'s arguments, and installs it for the test. Each test has its own order of work."""
    from support.stand_in.driver import Driver
    from support.stand_in.install import installed

    seed = zlib.crc32(request.node.name.encode())
    with ExitStack() as stack:
        yield lambda devices, **options: stack.enter_context(installed(Driver(devices, seed=seed, **options)))


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """One generated model, with an artifact for each kind of placement."""
    from support.artifacts import SmallModel

    return SmallModel(tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """A whole model, with a vocabulary."""
    from support.answers import Talker

    return Talker(tmp_path_factory.mktemp("talker"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A model that the stand-in runs quickly on any number of cards."""
    from support.stand_in.machines import TinyModel

    return TinyModel(tmp_path_factory.mktemp("tiny"))
