"""Finds out whether a step's padded rows would reach a live result or state."""
