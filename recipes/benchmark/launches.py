"""Measurements of whole commands, from their launch."""

import json
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

IMRL = [sys.executable, "-m", "imrl"]
PEER = [sys.executable, str(Path(__file__).with_name("peers.py"))]
LIMIT = 20  # seconds; a slower run counts as never


@contextmanager
def launched(*command, stderr=subprocess.DEVNULL):
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=stderr
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def seconds_to_return(side, env_id, seed, settings):
    """Until a row of about 20,000 frames, with 64 episodes or more, has a mean return of 0.9."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as out:
        if side == "imrl":
            settings = settings | {"env": env_id, "seed": seed, "out": out, "wandb": "disabled"}
            settings |= {"setup": "standard", "frames": 10**7, "eval_every": 10**7}
            flags = (f"--{name.replace('_', '-')}={value}" for name, value in settings.items())
            command = [*IMRL, "train", *flags]
        else:
            command = [*PEER, env_id, seed, 10**7, out, json.dumps(settings)]
        begun, rows = time.perf_counter(), Path(out, "metrics.jsonl")
        with launched(*command) as process:
            while (elapsed := time.perf_counter() - begun) < LIMIT:
                if process.poll() is not None:
                    raise RuntimeError(f"{command} ended early")
                lines = rows.read_text().split("\n")[-4:-1] if rows.exists() else []
                for row in map(json.loads, lines):
                    if row["train/episodes"] >= 64 and row["train/return"] >= 0.9:
                        return elapsed
                time.sleep(0.05)
    return math.inf


def seconds(*command):
    begun = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return time.perf_counter() - begun


def seconds_to_progress():
    """Until `imrl train`, with its defaults, shows a progress line with frames done."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as out:
        begun, shown = time.perf_counter(), b""
        with launched(*IMRL, "train", "--out", out, stderr=subprocess.PIPE) as process:
            while not re.search(rb"\dk/1\.00M", shown):
                shown += (more := process.stderr.read1())
                if not more:
                    raise RuntimeError(shown.decode())
            return time.perf_counter() - begun


def peak_mebibytes(*flags):
    """The peak resident memory of `imrl train`."""
    with (
        tempfile.TemporaryDirectory() as out,
        launched(*IMRL, "train", "--out", out, *flags) as process,
    ):
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"imrl train ended with the status {status}")
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
