"""The runs of a step's function: eager, or a warm-up, its probes and a recording."""
