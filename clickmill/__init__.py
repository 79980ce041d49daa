"""Click-through-rate models from raw ad logs. Each name is imported on first use."""

from schemas.errors import RetryableError, UserError
lazy from clickmill.project import Project
lazy from clickmill.specs import InferredSpec, infer_spec
lazy from jobs.analysis.comparison.ranking import Comparison
lazy from jobs.analysis.evaluation.evaluator import Evaluation
lazy from jobs.analysis.explanation.result import Explanation
lazy from jobs.analysis.tuning.result import TuningResult
lazy from jobs.samples.generation import SampleSummary
lazy from jobs.scoring.batch_scoring import ScoringResult
lazy from jobs.serving.exporter import ExportResult
lazy from jobs.serving.ranker import Ranker
lazy from jobs.serving.request_features import StaleExportError
lazy from jobs.workflows.arrival import ArrivalResult
lazy from jobs.workflows.champions import PromotionResult, RollbackResult
lazy from jobs.workflows.features import FeatureBuildResult
lazy from jobs.workflows.ingestion import IngestedTable, RetractionResult
lazy from jobs.workflows.models import ModelDescription, describe_models
lazy from jobs.workflows.rebinding import RebindResult
lazy from jobs.workflows.refresh import RefreshResult
lazy from jobs.workflows.samples import write_sample
lazy from jobs.workflows.schema import get_spec_schema
lazy from jobs.workflows.screening import ScreeningResult
lazy from jobs.workflows.status import Status
lazy from jobs.workflows.training import TrainingResult

__all__ = [
    "ArrivalResult",
    "Comparison",
    "Evaluation",
    "Explanation",
    "ExportResult",
    "FeatureBuildResult",
    "InferredSpec",
    "IngestedTable",
    "ModelDescription",
    "Project",
    "PromotionResult",
    "Ranker",
    "RebindResult",
    "RefreshResult",
    "RetractionResult",
    "RetryableError",
    "RollbackResult",
    "SampleSummary",
    "ScoringResult",
    "ScreeningResult",
    "StaleExportError",
    "Status",
    "TrainingResult",
    "TuningResult",
    "UserError",
    "describe_models",
    "get_spec_schema",
    "infer_spec",
    "write_sample",
]
