"""Batched MiniGrid tasks as TorchRL environments."""

from imrl.envs.batched import MiniGridBatch, make_env

__all__ = ["MiniGridBatch", "make_env"]
