"""The fallback: decoding through transformers, on its dynamic cache."""
