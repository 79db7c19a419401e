"""How each peer is called. A module imports its peer only when one of its sides is prepared."""
