"""Generates text with a whole model, without torch."""
