"""Plans for several hosts."""
