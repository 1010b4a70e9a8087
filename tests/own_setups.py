"""Setups of a user's own, for runs to import."""

import os
import signal

import imrl


def rarely(config, env):
    return imrl.make_policy(config, env, gate=imrl.RandomGate(0.1))


def broken(config, env):
    raise RuntimeError("this gate is broken")


def killed(config, env):
    os.kill(os.getpid(), signal.SIGKILL)
