"""All of a model but its routed experts, from a GGUF alone."""
