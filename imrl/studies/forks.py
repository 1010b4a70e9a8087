"""What a sweep's fork server imports, so that no run has to."""

import signal
from importlib import import_module

from imrl.training import PRELOAD

# Ctrl-C reaches the sweep too, which says so. Here it would print a traceback.
_handler = signal.getsignal(signal.SIGINT)
signal.signal(signal.SIGINT, signal.SIG_DFL if callable(_handler) else _handler)
import_module(PRELOAD)
import_module("wandb")
signal.signal(signal.SIGINT, _handler)
