"""Guesses at an answer's next tokens, which one pass of the model checks together."""
