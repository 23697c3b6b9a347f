"""Whole models beside llama.cpp, on one generated GGUF and with equal memory on the card."""
