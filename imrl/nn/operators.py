"""imrl's own operators, which a graph calls without looking inside."""

from typing import Any

import torch

KERNELS: dict[str, Any] = {}  # by operator, for compiled code to call with no dispatch


def register(name: str, schema: str, kernel: Any, fake: Any) -> Any:
    """The operator `imrl::name`, which runs `kernel` on a CPU. `fake` gives its results' shapes."""
    KERNELS[name] = kernel
    torch.library.define(f"imrl::{name}", schema)
    torch.library.impl(f"imrl::{name}", "cpu", kernel)
    torch.library.register_fake(f"imrl::{name}", fake)
    return getattr(torch.ops.imrl, name).default
