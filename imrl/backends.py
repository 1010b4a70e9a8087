"""Two ways to run a traced graph: as native code, or replayed with no compiler."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.passes.split_module import split_module

Graph = Callable[..., Sequence[Tensor]]

aten = torch.ops.aten


def _thin_product(left: Tensor, right: Tensor) -> Any:
    """A product with a vector, as arithmetic that can merge with its neighbours."""
    thin = 1 in (*left.shape, *right.shape)
    return (left.unsqueeze(-1) * right).sum(1) if thin else NotImplemented


def _thin_layer(bias: Tensor, left: Tensor, right: Tensor, **scales: float) -> Any:
    return NotImplemented if scales or right.shape[1] > 1 else bias + _thin_product(left, right)


# What to trace in place of the operators for which Inductor would leave its own code.
FOR_INDUCTOR: Any = {
    aten.bernoulli.default: lambda chance: (torch.rand_like(chance) < chance).to(chance),
    aten.mm.default: _thin_product,
    aten.addmm.default: _thin_layer,
}


def has_compiler() -> bool:
    """Whether Inductor can build C++ here. It keeps the trial's result with its graphs."""
    from torch._inductor import codecache, exc

    try:
        codecache.CppCodeCache.load("#include <omp.h>\n#include <Python.h>\n")
    except (exc.InvalidCxxCompiler, exc.CppCompileError, OSError):
        return False
    return True


def native(traced: fx.GraphModule, examples: list[Any]) -> Graph:
    """By Inductor, which is `torch.compile`'s backend."""
    _tidy(traced.graph)
    # Inductor would work out a lone number, such as Adam's step size, anew for each element that
    # it meets. A view makes it store the number first.
    for node in list(traced.graph.nodes):
        if _dims(node) and torch.Tag.pointwise in getattr(node.target, "tags", ()):
            for lone in (each for each in node.all_input_nodes if _dims(each) == 0):
                with traced.graph.inserting_before(node):
                    stored = traced.graph.call_function(aten.as_strided.default, (lone, (), ()))
                node.replace_input_with(lone, stored)
    traced.recompile()
    patches = {"size_asserts": False, "compile_threads": 1, "cpp_wrapper": True}
    return torch._inductor.standalone_compile(
        traced, examples, dynamic_shapes="from_example_inputs", options={"config_patches": patches}
    )


def replayed(traced: fx.GraphModule) -> Graph:
    """By TorchScript's interpreter, whose successors need a compiler. The results are the same.

    It would drop an operator that returns nothing, as an optimiser's do, so those stay in Python.
    """
    _tidy(traced.graph)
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
        split.submod_0 = torch.jit.script(split.submod_0)
    return torch.jit.optimized_execution(False)(split.forward)


def _tidy(graph: fx.Graph) -> None:
    """Drop what changes no number, and repeats of imrl's own operators on the same arguments."""
    firsts: dict[Any, fx.Node] = {}
    for node in graph.nodes:
        if node.target in (aten.detach.default, aten.alias.default):
            node.replace_all_uses_with(node.args[0])
        elif getattr(node.target, "namespace", None) == "imrl":
            node.replace_all_uses_with(firsts.setdefault((node.target, node.args), node))
    for node in reversed(graph.nodes):
        if getattr(node.target, "namespace", None) == "profiler":
            graph.erase_node(node)
    graph.eliminate_dead_code()


def _dims(node: fx.Node) -> int | None:
    return getattr(node.meta.get("val"), "ndim", None)
