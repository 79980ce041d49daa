"""Permutation importance: the drop in validation AUC when a feature's values are replaced with those of random rows."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from ctr_models.bundle import Scorer
from ctr_models.common.progress import report_progress
from ctr_models.data.row_filter import scan_items, scan_rows
from ctr_models.metrics.accumulator import get_weights
from ctr_models.metrics.functional import compute_auc
from jobs.analysis.feature_groups import group_columns_by_feature
from jobs.analysis.sampling import sample_rows
from schemas.manifest import LABEL_COLUMN, WEIGHT_COLUMN, Manifest

_TARGET_SCANNED_ROWS = 300_000
_MAX_POOL_ROWS = 100_000
_TARGET_SCORED_ROWS = 60_000  # Summed over all features.
_SAMPLE_SIZE_BOUNDS = (500, 5_000)


@dataclass
class PermutationImportance:
    row_count: int = 0
    auc_drops: dict[str, float] = field(default_factory=dict)  # By feature, descending. Empty if AUC is undefined.


def compute_permutation_importance(scorer: Scorer, manifest: Manifest) -> PermutationImportance:
    column_groups = group_columns_by_feature(manifest, scorer.model.columns)
    pool = _sample_validation_rows(scorer, manifest)
    if not len(pool):
        return PermutationImportance()

    # Positives are rare and AUC does not depend on the class ratio, so they get up to half of the sample.
    sample_size = int(np.clip(_TARGET_SCORED_ROWS // len(column_groups), *_SAMPLE_SIZE_BOUNDS))
    rng = np.random.default_rng(0)
    order = rng.permutation(len(pool))
    is_positive = pool[LABEL_COLUMN].to_numpy()[order] > 0
    positive_indices = order[is_positive][: sample_size // 2]
    negative_indices = order[~is_positive][: sample_size - len(positive_indices)]
    rows = pool.take(np.append(positive_indices, negative_indices))
    random_rows = pool.take(rng.integers(len(pool), size=len(rows)))
    labels, weights = rows[LABEL_COLUMN].to_numpy(), get_weights(rows)

    auc_drops = {}
    with report_progress("Computing permutation importance", len(column_groups)) as advance:
        score_rows = scorer.with_items(scan_items(manifest, scorer.model.item_columns))
        if (baseline_auc := compute_auc(labels, score_rows(rows), weights)) is None:
            return PermutationImportance()
        for feature, columns in column_groups.items():
            permuted = pa.table({name: (random_rows if name in columns else rows)[name] for name in rows.column_names})
            auc_drops[feature] = baseline_auc - (compute_auc(labels, score_rows(permuted), weights) or 0)
            advance(1)
    return PermutationImportance(len(rows), dict(sorted(auc_drops.items(), key=lambda item: -item[1])))


def _sample_validation_rows(scorer: Scorer, manifest: Manifest) -> pa.Table:
    """Sample from evenly spaced files of the validation split, so that the cost does not grow with the table."""
    split = scorer.info.splits.valid
    stride = max(1, scorer.info.valid.rows // _TARGET_SCANNED_ROWS)
    subset = manifest.model_copy(update={"files": split.get_files(manifest)[::stride]})
    columns = [LABEL_COLUMN, *[WEIGHT_COLUMN] * manifest.has_weights, *scorer.model.columns]
    return sample_rows(scan_rows(subset, split, columns), _MAX_POOL_ROWS)[0]
