"""Plain PyTorch pieces: networks, encoders and the DRU. Nothing here knows a TensorDict."""

from imrl.nn.dru import DRU
from imrl.nn.encoders import CategoryEncoder, DictEncoder, ImageEncoder, VectorEncoder, Waves
from imrl.nn.grid import ConvEncoder, GridEncoder
from imrl.nn.network import ForLearners, Network, OverLearners, PerLearner
from imrl.nn.standardise import Standardise

__all__ = [
    "DRU",
    "CategoryEncoder",
    "ConvEncoder",
    "DictEncoder",
    "ForLearners",
    "GridEncoder",
    "ImageEncoder",
    "Network",
    "OverLearners",
    "PerLearner",
    "Standardise",
    "VectorEncoder",
    "Waves",
]
