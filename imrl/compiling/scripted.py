"""Running a traced graph by TorchScript's interpreter, whose successors need a compiler."""

import warnings
from typing import Any

import torch
from torch import fx
from torch.fx.passes.split_module import split_module

_scripts: dict[str, Any] = {}  # by their code, since TorchScript never frees one


def scripted(traced: fx.GraphModule) -> Any:
    """A function of a list of the graph's inputs, with exactly its results.

    The graph must hold no tensors of its own. TorchScript would drop an operator that returns
    nothing, as an optimiser's do, so those stay in Python.
    """
    stays, part = False, {}
    for node in traced.graph.nodes:
        if hasattr(node.target, "overloadpacket"):
            stays = stays or not node.target._schema.returns
            node.target = node.target.overloadpacket
        if node.kwargs.get("device") is not None:  # TorchScript takes a device by its name
            node.update_kwarg("device", str(node.kwargs["device"]))
        part[node] = int(stays)
    split: Any = split_module(traced, traced, part.__getitem__, keep_original_order=True)
    with warnings.catch_warnings(action="ignore"):
        if (code := split.submod_0.code) not in _scripts:
            _scripts[code] = torch.jit.script(split.submod_0)
    split.submod_0 = _scripts[code]

    def run(inputs: list[torch.Tensor]) -> Any:
        with torch.no_grad(), torch.jit.optimized_execution(False):
            return split.forward(*inputs)

    return run
