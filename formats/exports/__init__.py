"""A plan in the files and flags of other programs."""
