"""Where a step's keys and values go: the one part of a model that looks across tokens."""
