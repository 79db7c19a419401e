"""The adapter of `moegraph serve`. `api` runs in the server's process, the rest in the model's."""
