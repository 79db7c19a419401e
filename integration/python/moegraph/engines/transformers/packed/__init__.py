"""Loads a quantised checkpoint so that its experts stay packed."""
