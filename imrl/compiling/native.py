"""Compiling a traced graph by Inductor, which is `torch.compile`'s backend."""

from typing import Any

import torch
from torch import fx
from torch._inductor.codecache import PyCodeCache

from imrl.compiling.products import FasterProducts, stored
from imrl.compiling.scratch import with_lasting_scratch
from imrl.compiling.toolchain import FLAGS


def native(traced: fx.GraphModule, examples: list[Any]) -> Any:
    """A function of a list of the graph's inputs, which must be laid out like `examples`."""
    _store_lone_numbers(traced.graph)
    on_cpu = all(each.is_cpu for each in examples)
    patches = {
        "cpp_wrapper": False,
        "size_asserts": False,
        "alignment_asserts": False,
        **FLAGS,
        # On a GPU, more than one thread would start a pool of processes.
        **({"post_grad_custom_pre_pass": FasterProducts()} if on_cpu else {"compile_threads": 1}),
    }
    compiled = torch._inductor.standalone_compile(
        fx.GraphModule({}, traced.graph),
        examples,
        dynamic_shapes="from_example_inputs",
        options={"config_patches": patches},
        donate_graph_module=True,
    )
    if not (on_cpu and PyCodeCache.modules):  # which is empty if the caches are turned off
        return lambda inputs: compiled(*inputs)
    return with_lasting_scratch(PyCodeCache.modules[-1])  # which has just been loaded


def _store_lone_numbers(graph: fx.Graph) -> None:
    """Inductor would work one, such as Adam's step size, out anew for each element it meets."""
    for node in list(graph.nodes):
        if _dims(node) and torch.Tag.pointwise in getattr(node.target, "tags", ()):
            for lone in (each for each in node.all_input_nodes if _dims(each) == 0):
                with graph.inserting_before(node):
                    node.replace_input_with(lone, graph.call_function(stored, (lone,)))


def _dims(node: fx.Node) -> int | None:
    return getattr(node.meta.get("val"), "ndim", None)
