"""Results as people read them, in the terminal or on a page, and as --json gives them."""
