"""Records the routes of a model that has no family, on the CPU, also where the experts exceed memory.

Many sequences go through one layer before any enters the next, so that its experts are read once for all of
them and then released. A batch would do that too, but with padding and with every sequence's attention in
memory at once. Here each sequence is an ordinary call of the model, in a thread that stops after each layer.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from strata_compile.engine.recording import passes_of, require_vocabulary
from strata_compile.formats.errors import StrataError
from strata_compile.formats.manifest import Manifest
from strata_compile.formats.models.weights import Weights
from strata_compile.formats.profiles.trace import Trace
from strata_compile.integrations.anatomy import experts_modules
from strata_compile.integrations.dense.source import DenseSource
from strata_compile.integrations.model import assemble
from strata_compile.integrations.rope import RopeScaling
from strata_compile.runtime.backend import not_numbers_error
from strata_compile.runtime.cpu.backend import CpuBackend
from strata_compile.runtime.experts import LoadedExperts

_MOST_SEQUENCES = 64  # in a pass, since torch starts a team of threads for each


class Recorder:
    def __init__(self, plan: Manifest, weights: Weights, dense: DenseSource, dtype: str = "float32") -> None:
        """`plan` is any plan of the model, and `dtype` is that of the dense part."""
        self._backend = CpuBackend(plan, weights)
        self._experts = _WatchedExperts(plan, self._backend)
        try:
            self._lm = assemble(dense, self._experts, getattr(torch, dtype))
            for layer, module in experts_modules(self._lm).items():
                module.register_forward_pre_hook(partial(_require_numbers, layer), with_kwargs=True)
        except BaseException:
            self.close()
            raise

    def record(
        self,
        sequences: Sequence[Sequence[int]],
        pass_tokens: int,
        advance: Callable[[int], object] = lambda _tokens: None,
    ) -> Iterator[Trace]:
        """A trace for each sequence. `advance` is told whenever some tokens have been through a layer."""
        require_vocabulary(sequences, self._lm.config.get_text_config().vocab_size)
        for together in passes_of(sequences, pass_tokens, _MOST_SEQUENCES):
            calls = [_Forward(self._lm, ids) for ids in together]
            try:
                with RopeScaling(self._lm).for_length(1):  # each by its own length, not by a longer one's
                    for layer in self._experts.layers:
                        for call in calls:
                            call.run_through(layer)
                            advance(len(call.trace[layer]))
                        self._backend.release(layer)
            finally:
                for call in calls:
                    call.abandon()
            yield from (call.trace for call in calls)

    def close(self) -> None:
        self._experts.close()


def _require_numbers(layer: int, _module: object, given: tuple[Any, ...], named: dict[str, Any]) -> None:
    if not all(each.isfinite().all() for each in (*given, *named.values()) if torch.is_tensor(each)):
        raise not_numbers_error(layer)


class _AbandonedError(Exception):
    """Unwinds a call whose remaining work, such as the logits, nobody wants."""


class _Forward(threading.Thread):
    """The model on one sequence. It runs only while `run_through` waits for it."""

    def __init__(self, lm: torch.nn.Module, ids: Sequence[int]) -> None:
        super().__init__(daemon=True)
        self.trace: dict[int, NDArray[np.int32]] = {}
        self._lm, self._ids = lm, ids
        self._resumed, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        self._abandoned = False
        self._failure: Exception | None = None

    def run_through(self, layer: int) -> None:
        self._resumed.release() if self.ident else self.start()
        self._paused.acquire()
        if self._failure:
            raise self._failure
        if layer not in self.trace or len(self.trace[layer]) != len(self._ids):
            raise StrataError(f"The model did not route each token once in layer {layer}, in its turn.")

    def abandon(self) -> None:
        self._abandoned = True
        self._resumed.release()
        if self.ident:
            self.join()

    def pause(self) -> None:
        self._paused.release()
        self._resumed.acquire()
        if self._abandoned:
            raise _AbandonedError

    def run(self) -> None:
        try:
            with torch.no_grad():
                self._lm(input_ids=torch.tensor([self._ids]), use_cache=False, logits_to_keep=1)
        except _AbandonedError:
            pass
        except Exception as error:
            self._failure = error
        finally:
            self._paused.release()


class _WatchedExperts(LoadedExperts):
    def forward(self, layer: int, x: Any, ids: Any, weights: Any, **where: Any) -> Any:
        call = threading.current_thread()
        assert isinstance(call, _Forward)
        call.trace[layer] = np.asarray(ids).astype(np.int32)
        # No routing depends on what the last layer's experts give, and no call resumes after it.
        y = None if layer == self.layers[-1] else super().forward(layer, x, ids, weights, **where)
        call.pause()
        return y
