"""Handing tensors to Numba kernels, and back."""

import numpy as np
import torch
from torch import Tensor


def array(tensor: Tensor) -> np.ndarray:
    """`tensor` as a C-ordered array on the CPU. It is a view where it can be."""
    return tensor.contiguous().numpy(force=True)


def tensor_like(values: np.ndarray, other: Tensor) -> Tensor:
    """`values` as a tensor on the device of `other`."""
    tensor = torch.from_numpy(values)
    return tensor if other.is_cpu else tensor.to(other.device)
