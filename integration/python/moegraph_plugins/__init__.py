"""The entry points that inference engines call in every process, whether switched on or not.

They live outside `moegraph` because importing that package loads the native library.
"""
