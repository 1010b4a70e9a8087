"""Importing this loads what a run needs, into a process that is imrl's own and no user's.

Python would spend seconds looking for garbage among those modules: while it imports and traces,
in each fork, which would then copy them, and at exit.
"""

import gc
from importlib import import_module

gc.set_threshold(100_000)
import_module("imrl.training.train")
gc.freeze()
