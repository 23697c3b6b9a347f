"""The weight types that have kernels."""

from strata_compile.formats.codings import floats, grids, k_quants, small_blocks

_FAMILIES = (floats, small_blocks, k_quants, grids)
CODINGS = {coding.name: coding for family in _FAMILIES for coding in family.FAMILY}
