"""From a prompt to text: the KV cache, the step and its graph, sampling and stopping."""
