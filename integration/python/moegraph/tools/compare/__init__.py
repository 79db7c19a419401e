"""`moegraph compare`: an engine's own server with the flag off and on. It imports no engine."""
