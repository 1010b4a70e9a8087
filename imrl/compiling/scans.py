"""Scanning a batch's grids once, where a graph would scan each minibatch that it draws."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx

from imrl.nn.bag import ROWS

Scans = Callable[[Sequence[Tensor]], list[Tensor]]

aten = torch.ops.aten


def lifted_scans(graph: fx.Graph, drawn_from: int) -> Scans:
    """Take out each scan of rows that `graph` draws from an input, from `drawn_from` on.

    The graph then has more inputs, and draws from those. The result makes them from the others.
    """
    inputs, scans = graph.find_nodes(op="placeholder"), []
    for node in graph.find_nodes(op="call_function", target=ROWS):
        grids, kind_of, *layout = node.args
        drawn = grids.args[0] if grids.target is aten.view.default else grids  # as sequences are
        if drawn.target is not aten.index_select.default or kind_of not in inputs:
            continue
        whole, dim, at = drawn.args
        if dim == 0 and whole in inputs[drawn_from:]:
            scans.append((inputs.index(whole), inputs.index(kind_of), layout))
            with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
                spans, rows = (graph.placeholder(f"{node}_{each}") for each in ("spans", "rows"))
            with graph.inserting_before(node):
                spans = graph.call_function(aten.index_select.default, (spans, 0, at))
                spans = graph.call_function(aten.view.default, (spans, [-1, 2]))
            for part in node.users:
                part.replace_all_uses_with((rows, spans)[part.args[1]])
    graph.eliminate_dead_code()

    def scan(given: Sequence[Tensor]) -> list[Tensor]:
        found = []
        for whole, kind_of, layout in scans:
            rows, spans = ROWS(given[whole].flatten(0, -4), given[kind_of], *layout)
            found += [rows, spans.view(len(given[whole]), -1)]
        return found

    return scan
