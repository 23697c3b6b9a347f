"""Generates text with a whole model, without torch."""

from strata_compile.engine.answer import Answer
from strata_compile.engine.api import Engine, load
from strata_compile.engine.generator import Piece
from strata_compile.engine.sampling import Sampling
from strata_compile.families import NoFamilyError

__all__ = ["Answer", "Engine", "NoFamilyError", "Piece", "Sampling", "load"]
