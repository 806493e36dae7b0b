"""Turns hedging off in a child process, where the fixture ``no_hedges`` cannot reach.

It waits for the child to import modfs, because some tests look at what a process has imported.
"""

import os
import sys

VARIABLE = "TEST_WITHOUT_HEDGES"
#: With these, no read is sent a second time for being slow, whether as a hedge or after a stall.
NUMBERS = {"hedge_samples": 10**6, "first_stall_seconds": 600, "least_stall_seconds": 600}


class _Finder:
    def find_spec(self, name, path=None, target=None):
        if name != "modfs._model.tuning":
            return None
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def load_and_tune(module):
            load(module)
            vars(module.TUNING).update(NUMBERS)

        spec.loader.exec_module = load_and_tune
        return spec


if VARIABLE in os.environ:
    sys.meta_path.insert(0, _Finder())
