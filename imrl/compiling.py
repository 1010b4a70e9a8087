"""Running a step of PyTorch code as one graph, with no Python between its operators.

The step is traced as it runs, which takes in its backward pass and its optimiser, and costs a
fraction of Dynamo's time to start and to call. In return, whatever it reads that is not a tensor
is fixed at the first call.
"""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.passes.split_module import split_module

from imrl.errors import ImrlError
from imrl.seeding import forked_rngs

# `True` is Inductor, `torch.compile`'s backend. `"trace"` replays the operators as they are.
Compile = bool | Literal["trace"]
Graph = Callable[..., Sequence[Tensor]]

aten = torch.ops.aten
# On the CPU, Inductor would leave the graph to draw these.
_DRAWS: Any = {aten.bernoulli.default: lambda chance: (torch.rand_like(chance) < chance).to(chance)}


def has_compiler() -> bool:
    """Whether Inductor can build C++ here. It keeps the trial's result with its graphs."""
    from torch._inductor import codecache, exc

    try:
        codecache.CppCodeCache.load("#include <omp.h>\n#include <Python.h>\n")
    except (exc.InvalidCxxCompiler, exc.CppCompileError, OSError):
        return False
    return True


class Compiled:
    """Calls like `step`, on a TensorDict and any more tensors. Each shape has a graph of its own.

    Args:
        state: lists every tensor, besides its arguments, that `step` reads or changes in place.
        keys: the entries of the TensorDict that `step` reads. By default, all of the first call's.
    """

    def __init__(
        self,
        step: Callable[..., Mapping[Any, Tensor]],
        state: Callable[[], Iterable[Tensor]],
        how: Compile = True,
        keys: list[NestedKey] | None = None,
    ) -> None:
        self.native = how != "trace"
        if self.native and not has_compiler():
            raise ImrlError(
                "compiling needs a C++ compiler, OpenMP and Python's headers. Install them, name "
                "the compiler in CXX, or leave compile at its default."
            )
        self.step, self.state, self.keys = step, state, keys
        self.graphs: dict[Any, tuple[Graph, list[Tensor], list[Any]]] = {}

    def __call__(self, batch: TensorDictBase, *more: Tensor) -> dict[Any, Tensor]:
        self.keys = self.keys or sorted(batch.keys(True, True), key=str)
        inputs = [*more, *(batch.get(key).contiguous() for key in self.keys)]
        shapes = batch.batch_size, *(each.shape for each in more)
        with torch.no_grad():
            if shapes not in self.graphs:
                self.graphs[shapes] = self._compile(batch.select(*self.keys), inputs, len(more))
            graph, state, names = self.graphs[shapes]
            return dict(zip(names, graph(*state, *inputs), strict=True))

    def refresh(self) -> None:
        """Drop the graphs, if `state` now lists other tensors than they were traced with."""
        places = [each.data_ptr() for each in dict.fromkeys(self.state())]
        self.graphs = {
            shape: (graph, held, names)
            for shape, (graph, held, names) in self.graphs.items()
            if places == [each.data_ptr() for each in held]
        }

    def _compile(self, like: TensorDictBase, inputs: list[Tensor], more: int) -> Any:
        state, names = list(dict.fromkeys(self.state())), list[Any]()
        # One tensor under two keys would be traced as one input.
        inputs, held = [each.clone() for each in inputs], [each.detach() for each in state]

        def flat(*tensors: Tensor) -> list[Tensor]:
            given = tensors[len(state) :]
            entries = dict(zip(self.keys or (), given[more:], strict=True))
            outputs = self.step(like.empty(recurse=True).update(entries), *given[:more])
            names[:] = outputs
            return list(outputs.values())

        before = [each.clone() for each in held]
        with forked_rngs():
            try:
                traced = make_fx(flat, _DRAWS if self.native else None)(*state, *inputs)
            except RuntimeError as error:
                raise ImrlError(
                    f"this step cannot be compiled, so turn compile off: {error}"
                ) from error
            finally:  # tracing took a real step
                for tensor, value in zip(held, before, strict=True):
                    tensor.copy_(value)
            graph = _native(traced, [*held, *inputs]) if self.native else _replayed(traced)
        return graph, held, names


def _native(traced: fx.GraphModule, examples: list[Tensor]) -> Graph:
    patches = {"size_asserts": False, "compile_threads": 1, "cpp_wrapper": True}
    return torch._inductor.standalone_compile(
        traced, examples, dynamic_shapes="from_example_inputs", options={"config_patches": patches}
    )


def _replayed(traced: fx.GraphModule) -> Graph:
    """By TorchScript's interpreter, whose successors need a compiler. The results are the same.

    It would drop an operator that returns nothing, as an optimiser's do, so those stay in Python.
    """
    stays, part = False, {}
    for node in list(traced.graph.nodes)[::-1]:
        if node.target in (aten.detach.default, aten.alias.default):
            node.replace_all_uses_with(node.args[0])
        if getattr(node.target, "namespace", None) == "profiler":
            traced.graph.erase_node(node)
    traced.graph.eliminate_dead_code()
    for node in traced.graph.nodes:
        if hasattr(node.target, "overloadpacket"):
            stays = stays or not node.target._schema.returns
            node.target = node.target.overloadpacket
        part[node] = int(stays)
    split = split_module(traced, traced, part.__getitem__, keep_original_order=True)
    with warnings.catch_warnings(action="ignore"):
        split.submod_0 = torch.jit.script(split.submod_0)
    return torch.jit.optimized_execution(False)(split.forward)
