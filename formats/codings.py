"""The weight types that have kernels."""

from strata_compile.formats import codings_floats, codings_grids, codings_k_quants, codings_small_blocks

_FAMILIES = (codings_floats, codings_small_blocks, codings_k_quants, codings_grids)
CODINGS = {coding.name: coding for family in _FAMILIES for coding in family.FAMILY}
