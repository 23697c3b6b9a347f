"""Profiles and traces, in this project's files and in those of other engines."""
