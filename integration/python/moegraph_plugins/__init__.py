"""Entry points: the command, and the plugins that engines call whether switched on or not.

They live outside `moegraph` because importing that package loads the native library.
"""
