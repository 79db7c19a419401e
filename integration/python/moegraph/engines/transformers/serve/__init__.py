"""The adapter behind `moegraph serve`: transformers' server, with our step in its batching loop."""
