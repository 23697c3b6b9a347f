"""Gated DeltaNet's kernels by themselves, on inputs that a test chooses."""

from ctypes import c_uint64

import numpy as np

from strata_compile.codegen.dense.delta import lower_delta
from strata_compile.codegen.dense.kernel import Places
from strata_compile.codegen.dense.lowering import _compile
from strata_compile.codegen.limits import Limits
from strata_compile.formats.batch import BATCH
from strata_compile.formats.graph import memory
from strata_compile.formats.graph.operators import Delta, inputs_of, weights_of
from strata_compile.formats.launch import Kernel
from strata_compile.runtime.cuda.lane import Lane
from strata_compile.runtime.view import View
from support.graphs import DELTA, RandomModel, _recurred


class DeltaCase:
    """A test may change `inputs`, which are mixed, gate, alpha and beta, and `weights`."""

    def __init__(self, heads, rows, **options):
        shape = RandomModel(windows=(DELTA,), delta_heads=heads, **options)
        self.graph, random = shape.graph, np.random.default_rng(rows)
        self.delta = next(each for each in self.graph.operators if isinstance(each, Delta))
        widths = [self.graph.widths[each] for each in inputs_of(self.delta)]
        self.inputs = [random.standard_normal((rows, width), np.float32) for width in widths]
        self.weights = [shape.vector(each) for each in weights_of(self.delta)]

    def exact(self):
        return _recurred(self.delta, *(each.astype(np.float64) for each in self.inputs + self.weights))


class DeltaOnCard:
    """Room for a step of as many rows as the case has. `path` is as in `RandomModel.load`."""

    def __init__(self, context, arch, case, path=None, sequences=1):
        self._case, delta, rows = case, case.delta, len(case.inputs[0])
        self.lane, self._kernels = Lane(context, context.stream(), context.event(), {}), []
        values = {
            each: context.allocate(rows * memory.value_row_bytes(case.graph, each))
            for each in (*inputs_of(delta), delta.out)
        }
        weights = {each: context.allocate(memory.weight_bytes(each)) for each in weights_of(delta)}
        for address, vector in zip(weights.values(), case.weights, strict=True):
            self.lane.upload(address, vector)
        prepared = context.allocate(rows * memory.prepared_row_bytes(delta))
        self._places = Places(case.graph, weights, "values", values, [prepared])
        states = context.allocate(sequences * memory.state_bytes(delta))
        self._spaces = {"batch": context.allocate(BATCH.itemsize), "cache": states}
        self._limits = Limits.of(path or arch)
        for bound in lower_delta(delta, self._places, "prompt"):
            spec = bound.spec
            cubin = _compile(spec, arch, self._limits).cubin
            self.lane = self.lane.with_module(cubin, [Kernel(spec.name, 1, spec.threads, spec.shared_bytes)])
            self._kernels.append(bound)

    def prompt(self, *spans):
        """The results of one step. Sequence n takes the case's rows in the n-th span."""
        record, taken = np.zeros(1, BATCH), np.concatenate([np.arange(*span) for span in spans])
        first = 0
        for n, (start, end) in enumerate(spans):
            record["segments"][0, n] = first, end - start, n, start
            record["rows"][0, first] = 0, start, n, 0
            first += end - start
        self.lane.upload(self._spaces["batch"], record.view(np.uint8))
        for value, rows in zip(inputs_of(self._case.delta), self._case.inputs, strict=True):
            padding = (0, 0), (0, -rows.shape[1] % memory.WARP_ROWS)
            self.lane.upload(self._places.values[value], np.pad(rows[taken], padding))
        self.launch(len(spans), max(end - start for start, end in spans))
        out, shape = self._case.delta.out, (len(taken), self._case.inputs[1].shape[1])
        return self.lane.download(View.packed(self._places.values[out], shape, "float32", None, None))

    def launch(self, segments, longest):
        quantities = {"one": 1, "segments": segments, "longest segment": longest}
        for n, bound in enumerate(self._kernels):
            spec, values = bound.spec, [self._spaces.get(*argument) for argument in bound.arguments]
            x, y, z = (-(-side.times * quantities[side.quantity] // side.per) for side in spec.grid)
            kernel, early = (
                Kernel(spec.name, x, spec.threads, spec.shared_bytes),
                self._limits.dependent_launch,
            )
            self.lane.launch(kernel, (c_uint64 * len(values))(*values), grid_yz=(y, z), early=early and n > 0)
