"""Evaluates a bundle on its test rows, and presents the result as JSON, text and HTML."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ctr_models.bundle import BundleInfo, load_bundle
from ctr_models.common.contention import throttle_spinning
from ctr_models.metrics.accumulator import DEFAULT_THRESHOLD
from ctr_models.metrics.intervals import MetricEstimates
from jobs.analysis.evaluation.layout import build_evaluation_page, format_evaluation
from jobs.analysis.evaluation.predictions import score_test_rows
from jobs.analysis.evaluation.results import EvaluationMetrics
from jobs.analysis.importance import PermutationImportance, compute_permutation_importance
from jobs.analysis.report.notebook import embed_report
from jobs.analysis.report.page import format_number
from jobs.storage.store import Store
from schemas.base import compute_config_hash
from schemas.errors import UserError
from schemas.manifest import Manifest
from schemas.spec import Spec


@dataclass
class Evaluation:
    bundle_path: str
    info: BundleInfo
    metrics: EvaluationMetrics
    importance: PermutationImportance
    threshold: float
    predictions_path: str
    report_path: str

    @property
    def intervals(self) -> MetricEstimates | None:
        return self.metrics.intervals

    def to_json(self) -> dict[str, Any]:
        return {
            "model": self.info.model,
            **self.metrics.to_output(),
            "feature_worth": self.importance.auc_drops,
            "bundle": self.bundle_path,
            "predictions": self.predictions_path,
            "report": self.report_path,
        }

    def to_text(self) -> str:
        return format_evaluation(self)

    def __repr__(self) -> str:
        test = self.metrics.test
        metrics = f"auc={format_number(test.auc)}, logloss={format_number(test.logloss)}"
        return f"<Evaluation of {self.info.model}: {metrics}, report_path={self.report_path!r}>"

    def _repr_html_(self) -> str:
        return embed_report(self.report_path)


def evaluate_bundle(
    spec: Spec,
    store: Store,
    manifest: Manifest,
    bundle_path: str,
    slice_columns: Sequence[str] = (),
    threshold: float = DEFAULT_THRESHOLD,
) -> Evaluation:
    """Score the rows of `manifest` in the bundle's test split, and write the predictions and an HTML report.

    Raises UserError if the bundle was trained on a feature table with another definition.
    """
    scorer = load_bundle(bundle_path)
    if scorer.info.definition != manifest.definition:
        raise UserError(
            f"{bundle_path} was trained on different features from {manifest.table}. Train a model on this table."
        )
    evaluation_id = compute_config_hash([scorer.path, manifest.version])
    output_directory = f"{store.get_reports_directory(spec.name)}/evaluate-{evaluation_id}"
    predictions_path = f"{output_directory}/predictions.parquet"
    with throttle_spinning():
        metrics = score_test_rows(
            spec, store, manifest, scorer, predictions_path, slice_columns, threshold, with_intervals=True
        )
        importance = compute_permutation_importance(scorer, manifest)
    evaluation = Evaluation(
        bundle_path=scorer.path,
        info=scorer.info,
        metrics=metrics,
        importance=importance,
        threshold=threshold,
        predictions_path=predictions_path,
        report_path=f"{output_directory}/report.html",
    )
    build_evaluation_page(evaluation, spec, store, manifest).write_html(evaluation.report_path)
    return evaluation
