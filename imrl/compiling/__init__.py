"""Running a step of PyTorch code as one graph, with no Python between its operators.

The step is traced as it runs, which takes in its backward pass and its optimiser, and costs a
fraction of Dynamo's time to start and to call. In return, whatever it reads that is not a tensor
is fixed at the first call.
"""

from imrl.compiling.graphs import Compile, Compiled
from imrl.compiling.toolchain import why_no_compiler

__all__ = ["Compile", "Compiled", "why_no_compiler"]
