"""Loads, runs and verifies an artifact."""

from strata_compile.formats.errors import InputError, StrataError
from strata_compile.runtime.buffer import Buffer
from strata_compile.runtime.experts import Experts, Graph
from strata_compile.runtime.loading import load

__all__ = ["Buffer", "Experts", "Graph", "InputError", "StrataError", "load"]
