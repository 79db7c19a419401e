"""Speculative decoding: who guesses the next tokens, and how many of them a step verifies."""
