"""Finds out which Python state a step reads, and what it changes."""
