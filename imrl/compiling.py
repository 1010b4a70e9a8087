"""Running a step of PyTorch code as one graph, with no Python between its operators.

The step is traced as it runs, which takes in its backward pass and its optimiser, and costs a
fraction of Dynamo's time to start and to call. In return, whatever it reads that is not a tensor
is fixed at the first call.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from imrl.backends import FOR_INDUCTOR, Graph, has_compiler, native, replayed
from imrl.errors import ImrlError
from imrl.seeding import forked_rngs

# `True` makes native code. `"trace"` replays the operators as they are.
Compile = bool | Literal["trace"]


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
                traced = make_fx(flat, FOR_INDUCTOR if self.native else None)(*state, *inputs)
            except RuntimeError as error:
                raise ImrlError(
                    f"this step cannot be compiled, so turn compile off: {error}"
                ) from error
            finally:  # tracing took a real step
                for tensor, value in zip(held, before, strict=True):
                    tensor.copy_(value)
            graph = native(traced, [*held, *inputs]) if self.native else replayed(traced)
        return graph, held, names
