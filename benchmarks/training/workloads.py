"""The model shapes that every system trains, and the settings of one trial. The peers' environment imports this too."""

from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

import numpy as np

FIELDS = [f"field{index}" for index in range(28)]
ITEM_FIELDS = [25, 1, 4, 7, 10, 13, 16, 19]  # The item's id, then the fields that follow from it.
CONTEXTS = {"page": 4, "clicked": 20, "unclicked": 50}
WORD_COUNT, TITLE_LENGTH = 50_000, 12
WARM_UP_STEPS = 2

EMBEDDING_DIM, HIDDEN = 20, (512, 256)
LAYERS, HEADS, HEAD_SIZE, CONTEXT_HIDDEN = 3, 2, 10, 32
TAFM = {"size": 16, "hidden": (256, 128, 64), "heads": 8, "head_size": 2, "reconstruction": 0.1}
TAFM |= {"word_size": 64, "text_size": 10, "lstm_layers": 4, "ngram": 5, "filters": 21}
FDNN = {"hidden": (170, 1700, 17), "buckets": 8192, "pretrain": False}


def compute_vocabulary_sizes(table_rows: int) -> list[int]:
    """Return each field's vocabulary size: a geometric series from 4 that sums to about `table_rows`."""
    largest = table_rows
    for _ in range(20):
        largest *= table_rows / np.geomspace(4, largest, len(FIELDS)).sum()
    return np.geomspace(4, largest, len(FIELDS)).round().astype(int).tolist()


def _count_dense_multiply_adds(*widths: int) -> int:
    return sum(before * after for before, after in pairwise(widths))


def _count_attention_multiply_adds(fields: int, size: int, width: int, projections: int) -> int:
    return fields * width * (projections * size + 2 * fields)


_DCIN_FIELDS = len(FIELDS) + len(CONTEXTS) * len(ITEM_FIELDS)
_TAFM_WIDTH = len(FIELDS) * TAFM["size"]


@dataclass(frozen=True)
class Workload:
    settings: dict
    batch_size: int
    # Multiply-adds of one row's forward pass, leaving out what can be shared: the work on items and texts.
    multiply_adds: int
    extras: tuple[str, ...] = ()  # Of "contexts" and "title".


_DFIN_SETTINGS = {"size": EMBEDDING_DIM, "layers": LAYERS, "heads": HEADS, "head_size": HEAD_SIZE}
_DFIN_SETTINGS |= {"residual": True, "scaled": False, "layer_norm": False}
WORKLOADS = {
    "deepfm": Workload(
        {"size": EMBEDDING_DIM, "hidden": HIDDEN},
        4096,
        _count_dense_multiply_adds(len(FIELDS) * EMBEDDING_DIM, *HIDDEN, 1),
    ),
    "dfin": Workload(
        _DFIN_SETTINGS, 4096, LAYERS * _count_attention_multiply_adds(len(FIELDS), EMBEDDING_DIM, HEADS * HEAD_SIZE, 4)
    ),
    "dcin-attention": Workload(
        _DFIN_SETTINGS | {"context_hidden": CONTEXT_HIDDEN},
        1024,
        LAYERS * _count_attention_multiply_adds(_DCIN_FIELDS, EMBEDDING_DIM, HEADS * HEAD_SIZE, 4)
        + len(CONTEXTS) * len(FIELDS) * EMBEDDING_DIM * CONTEXT_HIDDEN,
        ("contexts",),
    ),
    "tafm": Workload(
        TAFM,
        1024,
        _count_dense_multiply_adds(_TAFM_WIDTH + 3 * TAFM["text_size"], *TAFM["hidden"], 1)
        + _count_attention_multiply_adds(len(FIELDS), TAFM["size"], TAFM["heads"] * TAFM["head_size"], 3)
        + 3 * _TAFM_WIDTH * TAFM["size"],
        ("title",),
    ),
    "fdnn": Workload(FDNN, 1024, 2 * _count_dense_multiply_adds(*FDNN["hidden"], 1)),
}


@dataclass(frozen=True)
class Trial:
    """One system's single pass over generated rows, in its own process."""

    system: str
    model: str
    steps: int  # After the warm-up.
    test_rows: int
    table_rows: int
    data: str  # The directory of generated files.
    precision: str = "fp32"
    workers: int = 1
    compiled: bool = False
    graphs: bool = False
    batch_size: int | None = None  # Overrides the workload's.
    file_count: int = 1  # Training files of `steps` batches each. Only Clickmill reads more than one.
    cores: list[int] = field(default_factory=list)

    @property
    def workload(self) -> Workload:
        workload = WORKLOADS[self.model]
        return replace(workload, batch_size=self.batch_size or workload.batch_size)

    @property
    def split_sizes(self) -> dict[str, int]:
        """The row count of each split."""
        size = self.workload.batch_size
        training = {f"train.{index}" if index else "train": self.steps * size for index in range(self.file_count)}
        return {"warm-up": WARM_UP_STEPS * size, **training, "test": self.test_rows}

    def get_file_path(self, split: str, file_format: str) -> str:
        """`file_format` is "stored.parquet" (feature table rows), or "ids.parquet" or "ids.npz" (table indices)."""
        return str(self.directory / f"{split}-{self.split_sizes[split]}.{file_format}")

    @property
    def directory(self) -> Path:
        return Path(self.data, "-".join([str(self.table_rows), *self.workload.extras]))
