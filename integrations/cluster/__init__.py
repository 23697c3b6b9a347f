"""A model whose layers lie on several hosts."""
