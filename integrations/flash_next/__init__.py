"""Flash-Next's step, in a form that a CUDA graph can hold."""
