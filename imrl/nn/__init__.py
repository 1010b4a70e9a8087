"""Plain PyTorch pieces: networks, encoders and the DRU. Nothing here knows a TensorDict."""

from imrl.nn.cnn import ConvEncoder
from imrl.nn.dru import DRU
from imrl.nn.embedding import GridEncoder
from imrl.nn.network import Network

__all__ = ["DRU", "ConvEncoder", "GridEncoder", "Network"]
