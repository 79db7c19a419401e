"""Python runs this at start-up. It wraps torch's operators, and swaps in the emulated kernels."""

import ctypes
import importlib.machinery
import importlib.util
import os
import sys

BUILT = os.environ["STANDIN_BUILT"]


class Finder:
    def find_spec(self, name, path, target=None):
        if name == "moegraph._native":
            return importlib.util.spec_from_file_location(name, f"{BUILT}/_native.so")
        if name != "torch" or not (spec := importlib.machinery.PathFinder.find_spec(name)):
            return None
        execute = spec.loader.exec_module

        def execute_and_wrap(module):
            execute(module)
            if hasattr(module, "_C"):  # not a test's mock of an old torch
                ctypes.PyDLL(f"{BUILT}/liboperators.so").wrap_operators()

        spec.loader.exec_module = execute_and_wrap
        return spec


sys.meta_path.insert(0, Finder())
