"""The base class of all neural models. The trainer owns the embedding tables; a network maps embeddings to logits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from ctr_models.inputs import Embedded, Layout
from schemas.base import StrictConfig

# A loss function without reduction: (inputs, labels [B]) -> losses [B].
Objective = Callable[[Embedded, Tensor], Tensor]


@dataclass(frozen=True)
class Needs:
    """The inputs that a network requires, and the settings of its embedding tables."""

    size: int  # The embedding size D; 0 for a model with only first-order weights.
    linear: bool = False  # Provide `Embedded.linear`.
    numbers: bool = False  # Provide `Embedded.numbers`.
    contexts: bool = False  # Provide `Embedded.contexts` and `Embedded.items`.
    word_size: int = 0  # If positive, provide `Embedded.texts` with word embeddings of this size.
    word_vectors: str | None = None  # A word2vec text file that initializes the word embeddings.
    signed_buckets: int | None = None  # Use signed feature hashing, with at most this many buckets for each field.
    ftrl: tuple[float, float] | None = None  # Use FTRL-Proximal with these (L1, L2) penalties instead of Adagrad.


class NetworkConfig(StrictConfig):
    size: PositiveInt = 20
    """The embedding size."""


class Network(nn.Module):
    """A neural click model. Subclasses set `Config`, build their layers in `__init__`, and implement `forward`.

    Args:
        config: An instance of `Config`, parsed from the spec's `model` section.
        layout: The schema of the inputs.
    """

    Config: ClassVar[type[StrictConfig]] = NetworkConfig
    # Whether `train.graphs` may capture the training step as a CUDA graph, as it does for all built-in models. Batches
    # are then padded, so rows must be independent, and a step must not read tensor values or change state in Python.
    replayable: ClassVar[bool] = False
    # Whether `model.targets` defaults to all outcomes, instead of none.
    targets_all_outcomes: ClassVar[bool] = False

    def __init__(self, config: Any, layout: Layout) -> None:
        super().__init__()

    @classmethod
    def needs(cls, config: Any) -> Needs:
        """Return the inputs that the network requires under `config`."""
        return Needs(size=config.size)

    def forward(self, inputs: Embedded) -> Tensor:
        """Return the click logits, [B]."""
        raise NotImplementedError

    def forward_targets(self, inputs: Embedded, target_count: int) -> Tensor:
        """Return the click logits and then the outputs of the first `target_count` heads, [B, 1 + target_count].

        A network that implements this accepts `model.targets`, and builds `Layout.targets` heads.
        """
        raise NotImplementedError

    @classmethod
    def supports_targets(cls) -> bool:
        """Return whether `forward_targets` is implemented, and would not bypass an overriding `forward` or `loss`."""
        subclasses = cls.__mro__[: cls.__mro__.index(Network)]
        owner = next((base for base in subclasses if vars(base).keys() & {"forward", "forward_targets"}), Network)
        return owner is not Network and "forward_targets" in vars(owner) and cls.loss is Network.loss

    def loss(self, inputs: Embedded, labels: Tensor) -> Tensor:
        """Return each row's training loss, [B]."""
        return functional.binary_cross_entropy_with_logits(self(inputs).float(), labels, reduction="none")

    def pretraining(self) -> Sequence[Objective]:
        """Return the objectives to minimize before `loss`, for one epoch each. A warm start skips them."""
        return ()
