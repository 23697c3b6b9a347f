"""A decode step on the artifact's own dense kernels, for the families whose layers they cover."""
