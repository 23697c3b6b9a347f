"""One expert on some pairs, which is the same for one token, a window and a prompt."""

import numpy as np

from strata_compile.runtime.reference import activate
from support.stand_in.arithmetic import input_row_bytes, load_inputs, multiply, store_inputs
from support.stand_in.errors import require


def prepared_inputs(on, call):
    """Where `prepare` puts x, for gate if there is one and for up."""
    up = on.matrices[-2]
    after = call.inputs + call.tokens * input_row_bytes(up)
    return [call.inputs if matrix.coding is up.coding else after for matrix in on.matrices[:-1]]


def load_prepared(on, call, pairs):
    places = zip(prepared_inputs(on, call), on.matrices[:-1], strict=True)
    return [load_inputs(on, at, matrix, [pair // on.top_k for pair in pairs]) for at, matrix in places]


def write_inner(on, call, slot, expert, pairs, inputs):
    results = [_affine(on, call, slot, expert, role, each) for role, each in enumerate(inputs)]
    if call.prompt.tile_pairs and len(results) == 2:
        for pair, row in zip(pairs, results[0], strict=True):
            on.memory.write(call.prompt.gates + pair * row.nbytes, row)
    inner = activate(on.form, *(each.astype(np.float64) for each in results))
    store_inputs(on, call, call.inner, on.matrices[-1], pairs, inner)


def down_rows(on, call, slot, expert, pairs):
    """By pair."""
    inner = load_inputs(on, call.inner, on.matrices[-1], pairs)
    return dict(zip(pairs, _affine(on, call, slot, expert, len(on.matrices) - 1, inner), strict=True))


def _affine(on, call, slot, expert, role, inputs):
    product = multiply(on, call, slot, on.matrices[role], inputs)
    if not on.form.biased:
        return product
    require(call.biases, f"layer {call.layer} has biases, and its kernels are given none")
    rows = [matrix.rows for matrix in on.matrices]
    first = expert * sum(rows) + sum(rows[:role])
    return product + on.memory.read(call.biases + 4 * first, rows[role], np.float32)
