"""One run: its assembly, loop, evaluation, folder and logging."""

PRELOAD = "imrl.training.preload"  # by name, since importing it loads torch
