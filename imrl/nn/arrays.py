"""Handing tensors to Numba kernels."""

import numpy as np
from torch import Tensor


def array(tensor: Tensor) -> np.ndarray:
    """`tensor` as a C-ordered array on the CPU. It is a view where it can be."""
    return tensor.contiguous().numpy(force=True)
