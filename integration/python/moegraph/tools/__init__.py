"""The `moegraph` command. The library imports nothing from here."""
