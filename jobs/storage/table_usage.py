"""Records of the feature table that each spec name last used, which protect it from other specs' retention."""

from ctr_models.common import files
from ctr_models.common.records import load_record
from jobs.storage.store import Store
from schemas.base import VersionedRecord
from schemas.spec import Spec


class _TableUsage(VersionedRecord):
    definition: str  # The feature table's definition hash.


def record_table_usage(store: Store, spec: Spec) -> None:
    location = f"{store.table_usage_directory}/{spec.name}.json"
    content = _TableUsage(definition=spec.definition_hash).to_json()
    if not files.exists(location) or files.read_bytes(location) != content:
        files.write_bytes(location, content)


def load_table_usage(store: Store) -> dict[str, str]:
    """Return the feature table's definition hash for each spec name."""
    directory = store.table_usage_directory
    return {
        file_name.removesuffix(".json"): load_record(_TableUsage, f"{directory}/{file_name}").definition
        for file_name in files.list_files(directory)
        if file_name.endswith(".json")
    }
