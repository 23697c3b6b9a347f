"""Readers for the places that a model comes from."""
