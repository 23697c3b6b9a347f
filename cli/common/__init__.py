"""What several commands share: their arguments, loading, and where they write."""
