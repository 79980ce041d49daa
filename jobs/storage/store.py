"""The directory layout of a store."""

import uuid
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

from ctr_models.common import files
from jobs.storage.lock import acquire_lock
from schemas.errors import UserError


def get_bundle_name(bundle: str) -> str:
    """Return the name of a bundle's directory. Records contain the name, not the path, so that a store can be moved."""
    return bundle.rpartition("/")[2]


class Store:
    """The local directory or S3 prefix given by `--store`. Each `definition` argument is a definition hash.

    Args:
        frame_directories: For each table that is given as a DataFrame, the scratch directory with its Parquet files.
            Ingestion reads it instead of the table's `path`. An empty or missing directory delivers nothing.
    """

    def __init__(self, location: str, frame_directories: Mapping[str, str] | None = None) -> None:
        self.root, self.frame_directories = files.normalize_location(location), frame_directories or {}

    def check_exists(self) -> None:
        if not files.exists(self.root):
            raise UserError(f"There is no store at {self.root}. Check --store.")

    def get_ingested_table_path(self, table: str, definition: str) -> str:
        return f"{self.root}/ingested/{table}-{definition}"

    def get_feature_table_path(self, definition: str) -> str:
        return f"{self.features_directory}/{definition}"

    def get_models_directory(self, spec_name: str) -> str:
        """Return the directory that has a subdirectory for each training run of a spec."""
        return f"{self.root}/models/{spec_name}"

    def get_reports_directory(self, spec_name: str) -> str:
        return f"{self.root}/reports/{spec_name}"

    def get_refreshes_directory(self, spec_name: str) -> str:
        return f"{self.root}/refreshes/{spec_name}"

    @property
    def features_directory(self) -> str:
        return f"{self.root}/features"

    @property
    def table_usage_directory(self) -> str:
        return f"{self.root}/usage"

    @property
    def scratch_directory(self) -> str:
        return f"{self.root}/scratch"

    @property
    def default_data_directory(self) -> str:
        """The data directory that a spec is bound to if all its tables are DataFrames. It is never created."""
        return f"{self.root}/data"

    @property
    def is_local(self) -> bool:
        return "://" not in self.root

    @contextmanager
    def create_scratch_directory(self) -> Iterator[str]:
        """Yield a unique location under `scratch_directory`, and delete its content on exit."""
        directory = f"{self.scratch_directory}/{uuid.uuid4().hex}"
        try:
            yield directory
        finally:
            files.remove_path(directory)

    def acquire_writer_lock(self) -> AbstractContextManager[None]:
        """Return a reentrant context in which this thread is the only writer of the store's tables."""
        return acquire_lock(f"{self.root}/writer.lock")
