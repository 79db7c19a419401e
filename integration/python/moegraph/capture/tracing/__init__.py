"""Follows a step while it is captured, to find out what a replay must check."""
