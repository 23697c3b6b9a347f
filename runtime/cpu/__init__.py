"""The back end that runs an artifact with numba."""
