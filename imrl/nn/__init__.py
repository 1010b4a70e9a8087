"""Plain PyTorch pieces: networks, encoders and the DRU. Nothing here knows a TensorDict."""

from imrl.nn.cnn import ConvEncoder
from imrl.nn.dru import DRU
from imrl.nn.grid import GridEncoder
from imrl.nn.image import ImageEncoder
from imrl.nn.network import Network
from imrl.nn.parts import DictEncoder, OverLearners, PerLearner
from imrl.nn.table import CategoryEncoder, VectorEncoder

__all__ = [
    "DRU",
    "CategoryEncoder",
    "ConvEncoder",
    "DictEncoder",
    "GridEncoder",
    "ImageEncoder",
    "Network",
    "OverLearners",
    "PerLearner",
    "VectorEncoder",
]
