"""The `--data` directory to which each spec and each ingested table of a store is bound."""

import os
from collections.abc import Collection

from pydantic import BaseModel

from ctr_models.common import files
from ctr_models.common.records import load_record_or_default
from jobs.storage.store import Store
from schemas.base import VersionedRecord
from schemas.errors import UserError


class DataSource(BaseModel, frozen=True):
    location: str
    relative_location: str | None
    """Relative to the store, if both are local, so that the two can be moved or copied together."""

    def is_same(self, other: DataSource) -> bool:
        same_relative_location = self.relative_location and self.relative_location == other.relative_location
        return bool(same_relative_location) or os.path.realpath(self.location) == os.path.realpath(other.location)


class SpecBinding(BaseModel):
    data_source: DataSource
    tables: list[str] = []
    """The directory names of the ingested tables that the spec has ever used."""


class DataSourceRecord(VersionedRecord):
    """The content of data-sources.json, keyed by spec name."""

    specs: dict[str, SpecBinding] = {}


class DataSourceBindings:
    """Checks and updates the binding of the spec `spec_name`. The caller must own the store's writer lock.

    In the methods, `data` is the value of `--data`, and `tables` has directory names of ingested tables.
    """

    def __init__(self, store: Store, spec_name: str) -> None:
        self._store, self._spec_name, self._location = store, spec_name, f"{store.root}/data-sources.json"
        self._record = load_record_or_default(DataSourceRecord, self._location)
        self.binding = self._record.specs.get(spec_name)

    def check_binding(self, data: str, tables: Collection[str]) -> None:
        """Raise UserError if the spec, or any of `tables`, is bound to a directory other than `data`."""
        data_source = self._make_data_source(data)
        for name, binding in self._record.specs.items():
            has_common_tables = name == self._spec_name or not set(tables).isdisjoint(binding.tables)
            if has_common_tables and not binding.data_source.is_same(data_source):
                raise UserError(
                    f"In {self._store.root}, the tables of spec '{name}' were ingested from "
                    f"{binding.data_source.location}, and --data is {data_source.location}. For other data, use "
                    "another --store. If the data has moved, run `clickmill rebind SPEC --store DIR --data NEW_DIR`."
                )

    def get_data_directory(self) -> str:
        """Return the directory that the spec is bound to, or the store's default. This needs no lock."""
        if self.binding is None:
            return self._store.default_data_directory
        data_source = self.binding.data_source
        if data_source.relative_location and self._store.is_local:
            # The store and its data may have been moved or copied together.
            location = os.path.normpath(f"{self._store.root}/{data_source.relative_location}")
            if location == self._store.default_data_directory or os.path.exists(location):
                return location
        return data_source.location

    def get_foreign_tables(self, data: str | None) -> set[str]:
        """Return the tables bound to a directory other than `data`, which defaults to the spec's bound directory."""
        data_source = self._make_data_source(data) if data else self.binding and self.binding.data_source
        return {
            table
            for binding in self._record.specs.values()
            if data_source and not binding.data_source.is_same(data_source)
            for table in binding.tables
        }

    def bind(self, data: str, tables: Collection[str]) -> None:
        """Record that the spec ingests `data` into `tables`, and rebind the specs that had its previous directory."""
        previous_content, data_source = self._record.to_json(), self._make_data_source(data)
        self.binding = self._record.specs.setdefault(self._spec_name, SpecBinding(data_source=data_source))
        self.binding.tables = sorted({*self.binding.tables, *tables})
        previous_source = self.binding.data_source
        for binding in self._record.specs.values():
            if binding.data_source.is_same(previous_source):
                binding.data_source = data_source
        if (content := self._record.to_json()) != previous_content:
            files.write_bytes(self._location, content)

    def _make_data_source(self, data: str) -> DataSource:
        location = files.normalize_location(data)
        if "://" in location:
            return DataSource(location=location, relative_location=None)
        # Symbolic links are not resolved, because the target of a link such as `current` can change between releases.
        relative_location = os.path.relpath(location, self._store.root) if self._store.is_local else None
        return DataSource(location=location, relative_location=relative_location)
