"""Tool calls: how each family writes them, into a prompt and out of an answer."""
