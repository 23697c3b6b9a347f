"""The kernels of a projection, in each regime."""

from dataclasses import dataclass, replace
from math import prod

from strata_compile.codegen.decoder import trace_decoder
from strata_compile.codegen.dense.kernel import (
    BATCH,
    NULL,
    ONE,
    ROW_COUNT,
    ROWS,
    Arguments,
    Bound,
    Constant,
    KernelSpec,
    Places,
    constants,
    matrix_of,
    matrix_type,
)
from strata_compile.codegen.kinds import MOST_THREADS, SplitK, balanced
from strata_compile.codegen.limits import STATIC_SHARED_BYTES, WARP, Limits, most_registers
from strata_compile.codegen.tiling import choose_tilings
from strata_compile.formats.codings import CODINGS
from strata_compile.formats.graph.fusion import Product, Projection, RouterStep
from strata_compile.formats.graph.memory import input_types
from strata_compile.formats.graph.operators import ROUTE_EPSILON, Weight
from strata_compile.formats.kernels.program import Argument, Extent, Regime
from strata_compile.formats.kernels.scratch import input_bytes
from strata_compile.formats.kernels.slot import Matrix
from strata_compile.formats.model import align

FLOAT_TERMS = 2  # 16 bits of each activation
TOGETHER = 4  # rows of a window that share one decoding of the weights
_MOST_FMA_COLUMNS = 32  # with more, a tile of floats spills on a card that has no tensor cores for them
_ROUTE_THREADS = 128
_MOST_WINDOW_THREADS = 256  # with more, registers leave room for one block, whose loads nothing then hides
# Up to so many a window runs one row's kernel for each row, which saves launches and finds the weights in
# L2. On an H200, four rows of Qwen3-30B's router then take 3.1 µs, and not 5.4.
_MOST_REREAD_WEIGHTS = 5 << 20
_FEW_ROWS, _MANY_ROWS = 512, 16384  # of all a projection's matrices
_PRODUCT_HEADERS = ("common/mma", "common/warpgroup", "common/staging", "common/product")


@dataclass(frozen=True)
class Division:
    """Of a projection among threads. `k_splits` fixes the order of sums, so types and shapes alone set it."""

    threads: int
    k_splits: tuple[int, ...]  # by matrix: the threads that share a row

    @property
    def most_rows(self) -> int:
        """Of a block."""
        return self.threads // min(self.k_splits)


def divide(matrices: list[Matrix]) -> Division:
    """Each thread gets one batch of weights if it can, so that all are in flight before x is there.

    The largest matrix sets the size of a block. One whose rows have more batches gets fewer rows a block.
    """
    rows = sum(matrix.rows for matrix in matrices)
    block_rows = 8 if rows <= _FEW_ROWS else 16 if rows < _MANY_ROWS else 32
    batches = {matrix: _batches(matrix) for matrix in matrices}
    largest = max(matrices, key=lambda matrix: matrix.size_bytes)
    least = align(balanced(batches[largest], MOST_THREADS // block_rows), WARP // block_rows)

    def k_splits(matrix: Matrix) -> int:
        count = least
        while count * batches[largest] < least * batches[matrix] and count < least * block_rows // 2:
            count *= 2
        return count

    return Division(block_rows * least, tuple(map(k_splits, matrices)))


def _divide_with_router(router: Matrix, others: list[Matrix]) -> Division:
    """The router is divided as if alone. A block takes as many rows of the others as get a batch a thread."""
    own = divide([router])

    def k_splits(matrix: Matrix) -> int:
        counts = (own.threads // rows for rows in (WARP, 16, 8))
        return next((count for count in counts if count >= _batches(matrix)), own.threads // 8)

    return Division(own.threads, (*own.k_splits, *map(k_splits, others)))


def _batches(matrix: Matrix) -> int:
    """Of a row."""
    return -(-matrix.row_blocks // SplitK.of(matrix, 1).batch)


def shares_bytes(threads: int, block_rows: int) -> int:
    """Of `Shares` in templates/linear/shares.cuh."""
    return 4 * (threads + 8 * block_rows)


def lower_projection(step: Projection, at: Places, regime: Regime, limits: Limits) -> list[Bound]:
    is_small = step.runs > 1 or sum(prod(each.weight.shape) for each in step.products) <= _MOST_REREAD_WEIGHTS
    if (regime == "one" or (regime == "window" and is_small)) and _fits_one_kernel(step, at):
        return [_one(step, at)]
    if regime == "prompt":
        products = [_prompt(step, product, at, limits) for product in step.products]
    else:
        products = [_window(step, at)]
    return [_prepare(step, at, regime), *products, *([_route(step, step.choice, at)] if step.choice else [])]


def _one(step: Projection, at: Places) -> Bound:
    division, listed, blocks = _divided(step)
    settings = _row_constants(step, at) + _k_split_constants(step, division)
    settings += constants(INPUT_CHUNKS=_input_bytes(step, at) // 16, WRITES_NORMED=step.normed is not None)
    role, headers = "linear_one", ("linear/row", "linear/shares", "linear/k_splits", "linear/one")
    arguments = _row_arguments(step, at) | _product_arguments(step, at)
    more: tuple[str, ...] = ()
    if step.choice:
        role, more = "route_one", (*_choice_headers(step.choice), "linear/route_one")
        settings += _choice_constants(step, step.choice, at)
        arguments |= _choice_arguments(step.choice, at) | {"unsigned* tickets": ("tickets", 0)}
    title, grid = f"One row through {_described(step)}.", (Extent(blocks), ROWS, ONE)
    return KernelSpec(
        role, title, headers + more, role + listed, grid, division.threads, settings, _types(step)
    ).bind(arguments)


def _window(step: Projection, at: Places) -> Bound:
    """Shared memory has room for the largest matrix's input, if that fits. A larger input is read from L1."""
    division, listed, blocks = _divided(step)
    if division.most_rows == WARP and division.threads > _MOST_WINDOW_THREADS and division.threads % 64 == 0:
        division, blocks = replace(division, threads=division.threads // 2), 2 * blocks
    matrices = [matrix_of(product.weight) for product in step.products]
    largest = max(matrices, key=lambda matrix: matrix.size_bytes)
    staged_bytes = TOGETHER * input_bytes([largest.coding.name], largest.columns)
    other_bytes = _book_bytes(step) + TOGETHER * shares_bytes(division.threads, division.most_rows)
    settings = constants(
        TOKENS=TOGETHER,
        STAGED_CHUNKS=staged_bytes // 16 if staged_bytes + other_bytes <= STATIC_SHARED_BYTES else 1,
    )
    return KernelSpec(
        "linear_window",
        f"A window of rows through {_described(step)}.",
        ("linear/shares", "linear/k_splits", "linear/together", "linear/window"),
        f"linear_window{listed}",
        (Extent(1, "rows", TOGETHER), Extent(blocks), ONE),
        division.threads,
        _k_split_constants(step, division) + settings,
        _types(step),
    ).bind(
        {
            "size_t rows": ROW_COUNT,
            "const float* factors": at.temporary(0),
            "const char* inputs": [_input_of(step, product, at) for product in step.products],
            **_product_arguments(step, at),
        }
    )


def _prompt(step: Projection, product: Product, at: Places, limits: Limits) -> Bound:
    return prompt_product(
        product.weight, at, limits, _input_of(step, product, at), at.value(product.out),
        factors=at.temporary(0) if step.norm else NULL, scale=product.scale,
        bias=at.weight(product.bias), addend=at.value(product.addend), runs=step.runs,
    )  # fmt: skip


def prompt_product(
    weight: Weight, at: Places, limits: Limits, x: Argument, y: Argument,
    *, factors: Argument = NULL, scale: float = 1, bias: Argument = NULL, addend: Argument = NULL,
    runs: int = 1,
) -> Bound:  # fmt: skip
    """y = addend + scale × (factors × weight · x + bias), with x in the form that the type takes."""
    matrix = matrix_of(weight)
    codings = [matrix.coding]
    tiling = choose_tilings(codings * 2, limits)[-1]
    if not matrix.coding.quantised and not limits.has_tensor_cores(integers=False):
        tiling = replace(tiling, columns=min(tiling.columns, _MOST_FMA_COLUMNS))
    shared_bytes = tiling.shared_bytes(codings)
    tile_tokens = tiling.columns // (1 if matrix.coding.quantised else FLOAT_TERMS)
    return KernelSpec(
        "linear_prompt",
        f"A prompt through {_shape(weight)}.",
        (*_PRODUCT_HEADERS, "linear/prompt"),
        f"linear_prompt<{matrix_type(matrix)},\n    Tiling</* warps */ {tiling.warps}, /* columns */ "
        f"{tiling.columns}, /* stages */ {tiling.stages}, /* shared */ {shared_bytes}>>",
        (Extent(-(-matrix.rows // tiling.threads)), Extent(1, "rows", tile_tokens), ONE),
        tiling.threads,
        constants(SCALE=float(scale), FLOAT_TERMS=FLOAT_TERMS, RUNS=runs),
        (matrix.coding.name,),
        shared_bytes,
        most_registers(tiling.blocks(codings, limits) * tiling.threads),
    ).bind(
        {
            "size_t rows": ROW_COUNT,
            "const float* factors": factors,
            "const char* input": x,
            "const char* weights": at.weight(weight),
            "const float* bias": bias,
            "const float* addend": addend,
            "float* y": y,
        }
    )


def _prepare(step: Projection, at: Places, regime: Regime) -> Bound:
    columns, types = _columns(step), _types(step)
    listed = ",\n    ".join(matrix_type(Matrix(CODINGS[name], WARP, columns, 0)) for name in types)
    has_floats = not all(CODINGS[name].quantised for name in types)
    # A few rows leave most of the card idle, so a thread has one quad if it can.
    threads = min(columns // 16, MOST_THREADS) if regime == "prompt" else min(columns // 4, 2 * MOST_THREADS)
    return KernelSpec(
        "prepare",
        f"Rows of {columns} for {' and '.join(types)}.",
        ("linear/row", "linear/prepare"),
        f"prepare<{listed}>",
        (Extent(step.runs, "rows"), ONE, ONE),
        align(threads, WARP),
        _row_constants(step, at)
        + constants(
            FLOAT_TERMS=FLOAT_TERMS * (has_floats and regime == "prompt"),
            BEFORE_WINDOW=regime != "prompt",
        ),
        types,
    ).bind(
        {
            **_row_arguments(step, at),
            "float* factors": at.temporary(0),
            "char* inputs": [at.temporary(1 + n) for n in range(len(types))],
        }
    )


def _route(step: Projection, choice: RouterStep, at: Places) -> Bound:
    return KernelSpec(
        "route_rows",
        "The router's choice for each row.",
        (*_choice_headers(choice), "linear/route_rows"),
        "route_rows",
        (Extent(1, "rows", _ROUTE_THREADS // WARP), ONE, ONE),
        _ROUTE_THREADS,
        _choice_constants(step, choice, at),
    ).bind(
        {
            "size_t rows": ROW_COUNT,
            "const float* logits": at.value(step.products[0].out),
            **_choice_arguments(choice, at),
        }
    )


def _fits_one_kernel(step: Projection, at: Places) -> bool:
    return _input_bytes(step, at) + _columns(step) // 8 + _book_bytes(step) <= STATIC_SHARED_BYTES - 4096


def _book_bytes(step: Projection) -> int:
    return sum(trace_decoder(CODINGS[name]).book_bytes for name in input_types(step))


def _divided(step: Projection) -> tuple[Division, str, int]:
    """Also the matrices as template arguments, and the number of blocks."""
    matrices = [matrix_of(product.weight) for product in step.products]
    division = _divide_with_router(matrices[0], matrices[1:]) if step.choice else divide(matrices)
    pairs = list(zip(matrices, division.k_splits, strict=True))
    listed = ",\n    ".join(matrix_type(each, count, SplitK.of(each, count).batch) for each, count in pairs)
    return division, f"<{listed}>", sum(each.rows * count for each, count in pairs) // division.threads


def _columns(step: Projection) -> int:
    return step.products[0].weight.shape[1]


def _types(step: Projection) -> tuple[str, ...]:
    return tuple(input_types(step))


def _input_bytes(step: Projection, at: Places) -> int:
    return max(input_bytes([name], _columns(step)) for name in input_types(step))


def _input_of(step: Projection, product: Product, at: Places) -> Argument:
    return at.temporary(1 + input_types(step).index(product.weight.type))


def _row_constants(step: Projection, at: Places) -> tuple[tuple[str, Constant], ...]:
    epsilon = float(step.norm.epsilon) if step.norm else 0.0
    has_norm, gated = step.norm is not None, step.gating is not None
    by_gelu = step.gating is not None and step.gating.function == "gelu"
    return constants(
        COLUMNS=_columns(step),
        RUNS=step.runs,
        HAS_NORM=has_norm,
        EPSILON=epsilon,
        GATED=gated,
        BY_GELU=by_gelu,
        GATE_LIMIT=float(step.gating.limit or 0) if step.gating else 0.0,
    )


def _k_split_constants(step: Projection, division: Division) -> tuple[tuple[str, Constant], ...]:
    return constants(MOST_BLOCK_ROWS=division.most_rows, SCALES=tuple(each.scale for each in step.products))


def _choice_headers(choice: RouterStep) -> tuple[str, ...]:
    return "linear/scores", "linear/look_up" if choice.route.table else "linear/choose"


def _choice_constants(step: Projection, choice: RouterStep, at: Places) -> tuple[tuple[str, Constant], ...]:
    return constants(
        EXPERTS=at.graph.widths[step.products[0].out],
        TOP_K=at.graph.widths[choice.route.ids],
        NORMALISE=choice.route.normalise,
        BY_SIGMOID=choice.route.sigmoid,
        ROOT_SOFTPLUS=choice.route.root_softplus,
        ROUTE_EPSILON=ROUTE_EPSILON,
        HAS_FACTORS=choice.route.factors is not None,
        GROUPS=choice.route.groups,
        KEPT_GROUPS=choice.route.kept_groups,
        ROUTING_SCALE=float(choice.scale),
    )


def _row_arguments(step: Projection, at: Places) -> Arguments:
    return {
        "const float* x": at.value(step.x),
        "const float* up": at.value(step.gating.up if step.gating else None),
        "const float* share": at.value(step.gating.share if step.gating else None),
        "const float* norm": at.weight(step.norm.weight if step.norm else None),
        "float* normed": at.value(step.normed),
    }


def _product_arguments(step: Projection, at: Places) -> Arguments:
    return {
        "const char* weights": [at.weight(each.weight) for each in step.products],
        "const float* biases": [at.weight(each.bias) for each in step.products],
        "const float* addends": [at.value(each.addend) for each in step.products],
        "float* y": [at.value(each.out) for each in step.products],
    }


def _choice_arguments(choice: RouterStep, at: Places) -> Arguments:
    table: Arguments = {"const Batch* batch": BATCH, "const float* table": at.weight(choice.route.table)}
    return (table if choice.route.table else {}) | {
        "const float* choice_bias": at.weight(choice.route.bias),
        "const float* expert_factors": at.weight(choice.route.factors),
        "int* ids": at.value(choice.route.ids),
        "float* routing": at.value(choice.route.out),
    }


def _shape(weight: Weight) -> str:
    return f"{weight.shape[0]} by {weight.shape[1]} in {weight.type}"


def _described(step: Projection) -> str:
    return ", ".join(["a norm"] * bool(step.norm) + [_shape(each.weight) for each in step.products])
