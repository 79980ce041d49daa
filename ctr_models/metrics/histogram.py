"""Class counts by group and distinct score, from which every metric follows exactly."""

from collections.abc import Iterator

import numpy as np

from ctr_models.common.ragged import find_group_starts
from ctr_models.metrics.aggregation import ColumnArrays, ExternalAggregator
from ctr_models.metrics.functional import compute_row_losses, count_ranked_below


class ScoreHistogram:
    """`bins` has one row per (`group`, `score`), with the summed weights of its `positives` and `negatives`."""

    def __init__(self) -> None:
        self.bins = ExternalAggregator("group", "score")
        self.positive_weight = self.negative_weight = 0.0

    def add_batch(
        self,
        labels: np.ndarray,
        scores: np.ndarray,
        groups: np.ndarray | None = None,
        weights: np.ndarray | None = None,
    ) -> None:
        """Count rows; without `groups`, all are in group 0. Either every batch has `weights`, or none has.

        Raises ValueError unless every score is in [0, 1].
        """
        if not np.all((scores >= 0) & (scores <= 1)):
            raise ValueError("Every score must be a probability between 0 and 1.")
        clicks = (labels > 0).astype(np.int64)
        groups = np.zeros(len(labels), np.int8) if groups is None else groups
        columns = {"group": groups, "score": scores.astype(np.float64), "positives": clicks, "negatives": 1 - clicks}
        if weights is not None:
            columns |= {"positives": clicks * weights, "negatives": (1 - clicks) * weights}
            columns |= {"rows": np.ones_like(clicks), "clicks": clicks}
        self.bins.add_batch(columns)
        self.positive_weight += float(columns["positives"].sum())
        self.negative_weight += float(columns["negatives"].sum())

    def iter_group_sums(self, threshold: float | None = None) -> Iterator[ColumnArrays]:
        """Yield batches with one row per `group`: its `rows`, `clicks` and weighted sums.

        Those are `positives`, `negatives` and `concordant_pairs`. A `threshold` adds the sums of the other metrics.
        """
        # The last group of a batch of bins may continue in the next batch.
        pending: ColumnArrays | None = None
        for bins in self.bins:
            sums = _sum_by_group(bins, threshold)
            if pending and pending["group"][0] == sums["group"][0]:
                sums["concordant_pairs"][0] += float(pending["negatives"][0]) * sums["positives"][0]
                for name in sums.keys() - {"group"}:
                    sums[name][0] += pending[name][0]
            elif pending:
                yield pending
            yield {name: column[:-1] for name, column in sums.items()}
            pending = {name: column[-1:] for name, column in sums.items()}
        if pending:
            yield pending

    def compute_mean_auc(self, weight_by_row_count: bool = False) -> float | None:
        """Average the AUC of the groups that have both classes (GAUC). None if there is no such group.

        A group counts with the mean weight of its rows or, with `weight_by_row_count`, their total weight.
        """
        weighted_sum = total_weight = 0.0
        for sums in self.iter_group_sums():
            pair_counts = sums["positives"] * sums["negatives"]
            is_defined = pair_counts > 0
            group_weights = (sums["positives"] + sums["negatives"])[is_defined]
            weights = group_weights if weight_by_row_count else group_weights / sums["rows"][is_defined]
            weighted_sum += float(np.sum(weights * sums["concordant_pairs"][is_defined] / pair_counts[is_defined]))
            total_weight += float(weights.sum())
        return weighted_sum / total_weight if total_weight else None

    def compute_cumulative_counts(self, positives_per_step: float, negatives_per_step: float) -> np.ndarray:
        """Return cumulative (positives, negatives, sum of scores) in ascending score order. [points, 3].

        The histogram must have one group. Consecutive points are `positives_per_step` positives apart, or
        `negatives_per_step` negatives, or a proportional mix. Rows with equal scores are never split.
        """
        points, totals = [np.zeros((1, 3))], np.zeros(3)
        for bins in self.bins:
            score_sums = bins["score"] * (bins["positives"] + bins["negatives"])
            increments = np.column_stack([bins["positives"], bins["negatives"], score_sums])
            cumulative = np.vstack([totals, increments]).cumsum(axis=0)
            steps = np.floor((cumulative[:, 0] / positives_per_step + cumulative[:, 1] / negatives_per_step).round(9))
            points.append(cumulative[find_group_starts(steps)[1:]])
            totals = cumulative[-1]
        return np.unique(np.vstack([*points, totals]), axis=0)


def _count_ranked_below_in_group(counts: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Apply `count_ranked_below` to each group of bins. `starts` has the index of each group's first bin."""
    in_earlier_groups = np.repeat(np.cumsum(counts)[starts] - counts[starts], np.diff(starts, append=len(counts)))
    return count_ranked_below(counts) - in_earlier_groups


def _sum_by_group(bins: ColumnArrays, threshold: float | None) -> ColumnArrays:
    scores, positives, negatives = bins["score"], bins["positives"], bins["negatives"]
    starts = find_group_starts(bins["group"])
    terms = {
        "rows": bins["rows"] if "rows" in bins else positives + negatives,
        "clicks": bins.get("clicks", positives),
        "positives": positives,
        "negatives": negatives,
        "concordant_pairs": positives * _count_ranked_below_in_group(negatives, starts),
    }
    if threshold is not None:
        terms |= {
            "loss_sum": positives * compute_row_losses(1, scores) + negatives * compute_row_losses(0, scores),
            "score_sum": (positives + negatives) * scores,
            "squared_error_sum": positives * (1 - scores) ** 2 + negatives * scores**2,
            "true_positives": positives * (scores >= threshold),
            "false_positives": negatives * (scores >= threshold),
        }
    return {"group": bins["group"][starts]} | {name: np.add.reduceat(term, starts) for name, term in terms.items()}
