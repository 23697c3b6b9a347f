"""Whole models beside llama.cpp, on the same GGUF and with equal memory on the card."""
