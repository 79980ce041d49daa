"""Extends the feature tables of a refresh: the spec's and, if its definition differs, the champion's."""

from collections.abc import Mapping
from dataclasses import dataclass

from ctr_models.common.progress import logger
from jobs.feature_table.builder import update_feature_table
from jobs.ingestion.pipeline import ingest_tables
from jobs.ingestion.records import TableSnapshot
from jobs.refreshing.day_validation.validator import DayValidator
from jobs.registry.versions import ModelVersion, load_training_spec
from jobs.storage.quarantine import load_quarantined_days
from jobs.storage.store import Store
from jobs.storage.table_usage import record_table_usage
from jobs.training.runs import load_intact_bundle
from schemas.errors import UserError
from schemas.spec import Spec
from schemas.timing import from_epoch_day


@dataclass(frozen=True)
class ChampionTableStatus:
    """The definition hash of the champion's feature table if it was extended, or the error that prevented that."""

    definition_hash: str | None = None
    error: str | None = None


def extend_feature_tables(
    spec: Spec, data_directory: str, store: Store, champion: ModelVersion | None, day: int, accept: bool
) -> ChampionTableStatus:
    """Ingest new raw files, validate the days through the epoch day `day`, and extend both tables.

    Days are validated on the champion's table, or on the spec's if the champion is missing or unusable. `accept`
    overrides the failed checks of `day`.
    """
    with store.acquire_writer_lock():
        tables = ingest_tables(spec, data_directory, store)
        record_table_usage(store, spec)
        if champion is None:
            DayValidator(spec, store, tables, None, day).validate_and_commit(accept)
            return ChampionTableStatus()
        try:
            load_intact_bundle(champion.bundle)
            champion_spec = load_training_spec(champion.bundle, spec)
            if champion_spec.definition_hash != spec.definition_hash:
                champion_tables = ingest_tables(champion_spec, data_directory, store)
                _check_champion_has_day(tables[spec.impressions.table], champion_spec, champion_tables, day)
                DayValidator(champion_spec, store, champion_tables, champion, day).validate_and_commit(accept)
        except UserError as error:
            logger.warning("Version %s cannot score the new rows, which blocks promotion: %s", champion.version, error)
            DayValidator(spec, store, tables, None, day).validate_and_commit(accept)
            return ChampionTableStatus(error=str(error))
        if champion_spec.definition_hash == spec.definition_hash:
            DayValidator(spec, store, tables, champion, day).validate_and_commit(accept)
        else:
            quarantined_days = load_quarantined_days(store, champion_spec)
            update_feature_table(spec, store, tables, from_epoch_day(day), quarantined_days=quarantined_days)
        return ChampionTableStatus(champion_spec.definition_hash)


def _check_champion_has_day(
    impressions: TableSnapshot, champion_spec: Spec, champion_tables: Mapping[str, TableSnapshot], day: int
) -> None:
    """Raise `UserError` if only the new spec finds rows for `day`, as when the log has moved to another path."""
    name = champion_spec.impressions.table
    if day in impressions.days and day not in champion_tables[name].days:
        raise UserError(f"Table '{name}' ({champion_spec.tables[name].path}) has no rows for {from_epoch_day(day)}.")
