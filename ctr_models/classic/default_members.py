"""The members of the default blend, which depend on what the spec and the log offer."""

from typing import Any

from ctr_models.data.epoch_plan import RowGroupIndex
from ctr_models.encoding.feature_selection import FeatureSelection
from ctr_models.training.job import TrainingJob
from schemas.spec import Spec

_NETWORK = {"name": "dcnv2", "size": 8, "hidden": [256, 128], "dropout": 0.2, "train": {"stop_on_regression": True}}
# The smaller layers pay for the contexts in a request's latency.
_CONTEXT_SETTINGS = {"pool_contexts": True, "layers": 2, "rank": 32, "hidden": [128, 64], "dropout": 0.1}
# The network learns better at this rate from this many rows, where its batches have 1,024 rows or more.
_LARGE_ROW_COUNT, _LARGE_LEARNING_RATE = 2**19, 0.002
_AUXILIARY_WEIGHT = 0.3


def list_default_members(spec: Spec) -> list[dict[str, Any]]:
    network = dict(_NETWORK)
    if contexts := _select_contexts(spec):
        network |= _CONTEXT_SETTINGS | {"contexts": contexts}
    if outcomes := spec.impressions.outcomes:
        network["targets"] = [{"name": name, "auxiliary": True, "weight": _AUXILIARY_WEIGHT} for name in outcomes]
    return [{"name": "gbdt"}, network]


def _select_contexts(spec: Spec) -> list[str]:
    """The page context would need a chosen slate, and a history would leak labels across a random split."""
    column_names = {column.name for column in FeatureSelection.from_spec(spec, with_contexts=False).columns}
    if column_names.isdisjoint(spec.contexts.fields):
        return []
    if spec.model.contexts is not None:
        return spec.model.contexts
    return [name for name in spec.context_lengths if name != "page" and spec.split.method == "time"]


def scale_member(job: TrainingJob) -> TrainingJob:
    """Return a default member's `job`, with a higher learning rate if it trains the network on many rows."""
    train = job.spec.train
    if job.spec.model.name != _NETWORK["name"] or train.model_fields_set & {"learning_rate", "batch_size"}:
        return job
    row_count = RowGroupIndex.build(job.manifest, job.splits.train).get_sampled_row_count(train.negative_rate)
    if row_count < _LARGE_ROW_COUNT:
        return job
    train = train.model_copy(update={"learning_rate": _LARGE_LEARNING_RATE})
    return job.model_copy(update={"spec": job.spec.model_copy(update={"train": train})})
