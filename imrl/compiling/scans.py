"""Scanning a batch's grids once, where a graph would scan each minibatch that it draws."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from imrl.nn.bag import ROWS

Scans = Callable[[Sequence[Tensor]], list[Tensor]]
Moves = tuple[tuple[Any, ...], ...]  # operators, each with its arguments after the tensor

aten = torch.ops.aten


def lifted_scans(graph: fx.Graph, first: int) -> Scans:
    """Take out each scan of frames that `graph` draws from its input number `first` or a later one.

    The graph then draws from the scans, as more inputs. The result makes them from the others.
    """
    inputs, scans = graph.find_nodes(op="placeholder"), dict[Any, list[fx.Node]]()
    for node in _distinct_scans(graph):
        grids, kind_of, *layout = node.args
        whole, at, moves = _origin(grids)
        if whole not in inputs[first:] or kind_of not in inputs:
            continue
        key = inputs.index(whole), moves, inputs.index(kind_of), *layout
        if key not in scans:
            scans[key] = [_new_input(graph, f"{node}_{name}") for name in ("rows", "spans")]
        rows, spans = scans[key]
        with graph.inserting_before(node):
            spans = graph.call_function(aten.index_select.default, (spans, 0, at))
            spans = graph.call_function(aten.view.default, (spans, [-1, 2]))
        for part in list[Any](node.users):
            part.replace_all_uses_with((rows, spans)[part.args[1]])
    graph.eliminate_dead_code()
    keys = list(scans)  # the nodes would keep the whole graph alive

    def scan(given: Sequence[Tensor]) -> list[Tensor]:
        found = []
        for whole, moves, kind_of, *layout in keys:
            grids = given[whole]
            for move, *arguments in moves:
                grids = move(grids, *arguments)
            rows, spans = ROWS(grids, given[kind_of], *layout)
            found += [rows, spans.view(len(given[whole]), -1)]
        return found

    return scan


def _new_input(graph: fx.Graph, name: str) -> fx.Node:
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        return graph.placeholder(name)


def _distinct_scans(graph: fx.Graph) -> Iterable[fx.Node]:
    """Merges those that are alike. None may move in a graph that changes any bytes in place."""
    for node in graph.nodes:
        in_place = hasattr(node.target, "_schema") and node.target._schema.is_mutable
        dtypes = (getattr(each.meta.get("val"), "dtype", None) for each in node.all_input_nodes)
        if in_place and torch.uint8 in dtypes:
            return ()
    firsts = dict[Any, fx.Node]()
    for node in graph.find_nodes(op="call_function", target=ROWS):
        node.replace_all_uses_with(firsts.setdefault(node.args, node))
    return firsts.values()


def _origin(node: Any) -> tuple[Any, Any, Moves]:
    """If `node` is `whole[at]`, rearranged within each frame: those two, and how it was."""
    move: tuple[Any, ...]
    match node.target, node.args:
        case aten.index_select.default, (whole, 0, at):
            return whole, at, ()
        case aten.clone.default, _:
            move = (Tensor.contiguous,)
        case aten.view.default | aten._unsafe_view.default, (_, [_, *shape]):
            move = Tensor.reshape, (-1, *shape)
        case aten.permute.default, (_, [0, *_] as order):
            move = node.target, order
        case aten.constant_pad_nd.default, (_, ends, *fill) if (
            len(ends) < 2 * node.meta["val"].ndim
        ):
            move = node.target, ends, *fill
        case _:
            return None, None, ()
    whole, at, moves = _origin(node.args[0])
    apart = at is not None and len(node.meta["val"]) % len(at.meta["val"]) == 0
    return (whole, at, (*moves, move)) if apart else (None, None, ())
