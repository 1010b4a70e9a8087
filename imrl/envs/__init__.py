"""Tasks as batched TorchRL environments, in which each side has its own view."""

from imrl.envs.batched import TaskEnv
from imrl.envs.blank import blank_env
from imrl.envs.identity import identify, require_same_task
from imrl.envs.make import make_env, require_drawn_episodes
from imrl.envs.random_play import Scales
from imrl.envs.task import Sensor, Task

__all__ = [
    "Scales",
    "Sensor",
    "Task",
    "TaskEnv",
    "blank_env",
    "identify",
    "make_env",
    "require_drawn_episodes",
    "require_same_task",
]
