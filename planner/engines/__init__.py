"""Plans for other engines."""
