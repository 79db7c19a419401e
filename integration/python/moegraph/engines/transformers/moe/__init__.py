"""A model's routers and experts on moegraph's operations."""
