"""Construction of a network without advancing the random number generator that the whole process shares."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# The functions of `torch`, `torch.Tensor` and `torch.nn.init` that take a `generator`, without a trailing underscore.
_RANDOM_FUNCTION_NAMES = {
    *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "random"),
    *("uniform", "normal", "bernoulli", "multinomial", "poisson", "exponential", "geometric", "cauchy", "log_normal"),
    *("kaiming_uniform", "kaiming_normal", "xavier_uniform", "xavier_normal", "trunc_normal", "orthogonal", "sparse"),
}


class PrivateGeneratorMode(TorchFunctionMode):
    """Within the block, the calling thread draws from a copy of the default CPU generator.

    `torch.random.fork_rng` would instead rewind the shared generator, so that other threads repeat their draws.
    """

    _generator: torch.Generator | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "").rstrip("_") in _RANDOM_FUNCTION_NAMES and kwargs.get("generator") is None:
            # The copy is made at the first draw, because a user's constructor may seed the default generator.
            self._generator = self._generator or torch.default_generator.clone_state()
            kwargs = kwargs | {"generator": self._generator}
        return func(*args, **kwargs)
