"""Copies a feature table with seeded Gaussian noise on its numeric columns, to measure a model's robustness."""

import numpy as np
import pyarrow as pa
from scipy.special import ndtri

from ctr_models.common import files
from ctr_models.common.columns import to_float64
from ctr_models.common.progress import report_progress
from ctr_models.data.row_filter import scan_rows
from jobs.analysis.sampling import sample_rows
from jobs.storage.parquet import open_parquet_writer, read_batches, read_schema
from schemas.base import compute_config_hash
from schemas.errors import UserError
from schemas.manifest import Manifest

_MAX_SAMPLE_ROWS = 200_000


def estimate_robust_std(values: np.ndarray) -> float:
    """Return the standard deviation implied by the interquartile range, or the sample's if that range is 0."""
    finite_values = values[np.isfinite(values)]
    if not len(finite_values):
        return 0.0
    low, high = np.quantile(finite_values, [0.25, 0.75])
    return float((high - low) / (2 * ndtri(0.75)) or finite_values.std())


def write_noisy_table(manifest: Manifest, noise: float, parent_directory: str) -> Manifest:
    """Add noise of `noise` robust standard deviations, and return the manifest of the copy.

    Existing files are reused. Every experiment and seed gets the same noisy rows, so their differences stay paired.
    """
    names = [column.name for column in manifest.columns if column.kind == "number"]
    if not names:
        raise UserError("noise: the feature table has no numeric column. Remove the key from the preset.")
    directory = f"{parent_directory}/noisy-{compute_config_hash([manifest.model_dump(), noise])}"
    copies = [
        file.model_copy(update={"path": f"{directory}/{index}.parquet"}) for index, file in enumerate(manifest.files)
    ]
    if missing_indices := [index for index, copy in enumerate(copies) if not files.exists(copy.path)]:
        with report_progress(f"Adding noise of {noise:g}", len(missing_indices)) as advance:
            sample, _ = sample_rows(scan_rows(manifest, None, names), _MAX_SAMPLE_ROWS)
            noise_stds = {name: noise * estimate_robust_std(to_float64(sample[name])) for name in names}
            for index in missing_indices:
                _copy_with_noise(manifest.files[index].path, copies[index].path, noise_stds, seed=index)
                advance(1)
    return manifest.model_copy(update={"table": directory, "files": copies})


def _copy_with_noise(source: str, target: str, noise_stds: dict[str, float], seed: int) -> None:
    rng = np.random.default_rng(seed)
    with open_parquet_writer(target, read_schema(source)) as writer:
        for rows in read_batches(source):
            columns = dict(zip(rows.column_names, rows.columns, strict=True))
            for name, std in noise_stds.items():
                columns[name] = pa.array(to_float64(rows[name]) + rng.normal(0, std, len(rows)), from_pandas=True)
            writer.write_table(pa.table(columns, writer.schema))
