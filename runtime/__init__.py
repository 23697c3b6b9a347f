"""Loads, runs and verifies an artifact."""
