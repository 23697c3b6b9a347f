"""One short file for each architecture, and the blocks that they share: headers in, a graph out."""

from strata_compile.families.errors import NoFamilyError
from strata_compile.families.reading import dense_weights, read_graph

__all__ = ["NoFamilyError", "dense_weights", "read_graph"]
