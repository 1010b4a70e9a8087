"""Tracing a step, and keeping a graph for each shape of its inputs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, fx
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from imrl.compiling.scans import Scans, lifted_scans
from imrl.compiling.scripted import scripted
from imrl.compiling.toolchain import building, why_no_compiler
from imrl.errors import ImrlError
from imrl.seeding import forked_rngs

# `True` makes native code. `"trace"` replays the operators as they are.
Compile = bool | Literal["trace"]


class _Graph(NamedTuple):
    run: Callable[[list[Tensor]], Sequence[Tensor]]  # on the state, the arguments and the scans
    state: list[Tensor]
    names: list[Any]  # of the outputs
    scans: Scans


class Compiled:
    """Runs `step`, on a TensorDict and any more tensors. Each shape has a graph of its own.

    A plain dict of the entries is faster to make and to read. So `on` takes that, beside a
    TensorDict that is nested `like` them.

    Args:
        state: lists every tensor, besides its arguments, that `step` reads or changes in place.
        keys: the entries that `step` reads. By default, all of the first call's.
    """

    def __init__(
        self,
        step: Callable[..., Mapping[Any, Tensor]],
        state: Callable[[], Iterable[Tensor]],
        how: Compile = True,
        keys: Iterable[NestedKey] = (),
    ) -> None:
        self.native = how != "trace"
        if self.native and (cause := why_no_compiler()):
            raise ImrlError(
                "compiling needs a C++ compiler, OpenMP, Python's headers, the openssl program and "
                f"paths with no spaces. See to that, or leave compile at its default: {cause}"
            )
        self.step, self.state, self.keys = step, state, sorted(keys, key=str)
        self.graphs: dict[Any, _Graph] = {}

    def on(
        self, like: TensorDictBase, entries: Mapping[NestedKey, Tensor]
    ) -> Callable[..., dict[Any, Tensor]]:
        """`step` on these entries, which must not change, as a function of any more tensors."""
        self.keys = self.keys or sorted(entries, key=str)
        given, scanned = [entries[key].contiguous() for key in self.keys], {}

        def call(*more: Tensor) -> dict[Any, Tensor]:
            shapes = like.batch_size, *[each.shape for each in more]
            if shapes not in self.graphs:
                self.graphs[shapes] = self._compile(like.select(*self.keys), [*more, *given])
            graph, state, names, scans = self.graphs[shapes]
            inputs = [*state, *more, *given]
            if shapes not in scanned:
                scanned[shapes] = scans(inputs)
            return dict(zip(names, graph(inputs + scanned[shapes]), strict=True))

        return call

    def refresh(self) -> None:
        """Drop the graphs, if `state` now lists other tensors than they were traced with."""
        places = [each.data_ptr() for each in dict.fromkeys(self.state())]
        self.graphs = {
            shapes: graph
            for shapes, graph in self.graphs.items()
            if places == [each.data_ptr() for each in graph.state]
        }

    @torch.no_grad()
    def _compile(self, like: TensorDictBase, inputs: list[Tensor]) -> _Graph:
        state, names = list(dict.fromkeys(self.state())), list[Any]()
        more = len(inputs) - len(self.keys)
        # One tensor under two keys would be traced as one input.
        inputs, held = [each.clone() for each in inputs], [each.detach() for each in state]

        def flat(*tensors: Tensor) -> list[Tensor]:
            given = tensors[len(state) :]
            entries = dict(zip(self.keys, given[more:], strict=True))
            outputs = self.step(like.empty(recurse=True).update(entries), *given[:more])
            names[:] = outputs
            return list(outputs.values())

        before = [each.clone() for each in held]
        with forked_rngs():
            try:
                traced = _tidied(graph_of(flat, [*state, *inputs]))
            except RuntimeError as error:
                raise ImrlError(
                    f"this step cannot be compiled, so turn compile off: {error}"
                ) from error
            finally:  # tracing took a real step
                for tensor, value in zip(held, before, strict=True):
                    tensor.copy_(value)
            scans = lifted_scans(traced.graph, len(held) + more)
            constants = _lifted(traced)
            if self.native:
                from imrl.compiling.native import native  # half a second, and 60 MB

                with building():
                    run = native(traced, constants + held + inputs + scans(held + inputs))
            else:
                run = scripted(traced)
        return _Graph(lambda given: run(constants + given), held, names, scans)


def graph_of(step: Callable[..., Any], inputs: Sequence[Tensor], **options: Any) -> fx.GraphModule:
    """The operators that `step` runs on `inputs`. `options` are those of `make_fx`."""
    # With no mode to find, `make_fx` makes one for each tensor whose shape it notes.
    with tracing(TracingContext(FakeTensorMode(allow_fallback_kernels=True))):
        return make_fx(step, **options)(*inputs)


def _lifted(traced: fx.GraphModule) -> list[Tensor]:
    """Make the graph's own tensors its first inputs, and return them."""
    constants = list[Tensor]()
    for node in traced.graph.find_nodes(op="get_attr"):
        constants.insert(0, getattr(traced, node.target))
        with traced.graph.inserting_before():
            node.replace_all_uses_with(traced.graph.placeholder(node.name))
        traced.graph.erase_node(node)
    return constants


def _tidied(traced: fx.GraphModule) -> fx.GraphModule:
    """Drop what changes no number."""
    graph = traced.graph
    for node in graph.nodes:
        if node.target in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            node.replace_all_uses_with(node.args[0])
    for node in reversed(graph.nodes):
        if getattr(node.target, "namespace", None) == "profiler":
            graph.erase_node(node)
    graph.eliminate_dead_code()
    return traced
