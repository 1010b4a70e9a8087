"""One run: its assembly, loop, evaluation, folder and logging."""
