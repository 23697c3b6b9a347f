"""Decoding through transformers: the KV cache, the step and its graph, and sampling."""
