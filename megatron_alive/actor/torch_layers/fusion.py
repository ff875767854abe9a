"""Element-wise steps that `torch.compile` fuses into a kernel or two. Without it, the same lines run as they are.

A fused function has no gradient. The autograd function that calls it writes out the backward pass, which is fused too.
So a forward pass runs the same kernel with gradients as without, and gives the same log-probabilities to the bit.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

# The compiler tunes a kernel for the first size that it sees, and an empty micro-batch must not be that. With
# fewer rows than twice a GPU's multiprocessors, it would split each row's sums over more kernels.
FEWEST_ROWS = 384


class Fused[**Arguments, Result]:
    """A function whose tensors of two or more axes may vary in their first. Any other change compiles it again."""

    is_enabled: ClassVar[bool] = False

    def __init__(self, function: Callable[Arguments, Result], kernels: int) -> None:
        self.function = function
        self.kernels = kernels

    def __call__(self, *arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        assert not options, "A fused function takes its arguments by position."
        rows: Any = arguments[0]
        if Fused.is_enabled and len(rows) >= FEWEST_ROWS:
            return self.run_compiled(*arguments)
        return self.function(*arguments, **options)

    def run_compiled(self, *arguments: Any) -> Result:
        # Detached, since the compiler would make one version for tensors that want a gradient and one for others.
        inputs = [argument.detach() if isinstance(argument, Tensor) else argument for argument in arguments]
        for tensor in inputs:
            if isinstance(tensor, Tensor) and tensor.dim() > 1:
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return self._compiled(*inputs)

    @cached_property
    def _compiled(self) -> Callable[..., Result]:
        return torch.compile(self.function, dynamic=False)


def fused[**Arguments, Result](kernels: int) -> Callable[[Callable[Arguments, Result]], Fused[Arguments, Result]]:
    """Marks a function that compiles to at most so many kernels. A trace charges each with reading all the inputs."""
    return lambda function: Fused(function, kernels)
