"""All of a model but its routed experts, from a GGUF alone."""

from strata_compile.integrations.gguf.source import open_gguf

__all__ = ["open_gguf"]
