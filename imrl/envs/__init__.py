"""Tasks as batched TorchRL environments, in which each side has its own view."""

from imrl.envs.batched import TaskEnv
from imrl.envs.opening import make_env
from imrl.envs.task import Task

__all__ = ["Task", "TaskEnv", "make_env"]
