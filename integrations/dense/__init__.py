"""All of a model but its routed experts: where it comes from, and how it gets into torch."""
