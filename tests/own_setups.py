"""Setups of a user's own, for runs to import."""

import os
import signal
import time
from pathlib import Path

import imrl


def rarely(config, env):
    return imrl.make_policy(config, env, gate=imrl.RandomGate(0.1))


def broken(config, env):
    raise RuntimeError("this gate is broken")


def telling(config, env):
    """Fails once it plays, with the variable WORD and the size of the batch."""

    def fail(*_):
        raise RuntimeError(f"{os.environ['WORD']}\n{config.num_envs}")

    policy = imrl.make_policy(config, env)
    policy.register_forward_hook(fail)
    return policy


def killed(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def slow(config, env):
    """A batch of 4 steps takes longer than a process needs to exit."""
    policy = imrl.make_policy(config, env)
    policy.register_forward_hook(lambda *_: time.sleep(0.3))
    return policy


def held(config, env):
    """The default policy. Once it has logged a row, it waits while the study has a file "hold"."""

    def wait(*_):
        while (out / "metrics.jsonl").exists() and (out.parents[2] / "hold").exists():
            time.sleep(0.02)

    out, policy = Path(config.out), imrl.make_policy(config, env)
    policy.register_forward_hook(wait)
    return policy
