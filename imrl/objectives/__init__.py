"""The advantage, the loss, and the update that applies it."""

from imrl.objectives.advantage import MosaicAdvantage
from imrl.objectives.ppo import MosaicPPOLoss
from imrl.objectives.update import PPOUpdate, minibatches

__all__ = ["MosaicAdvantage", "MosaicPPOLoss", "PPOUpdate", "minibatches"]
