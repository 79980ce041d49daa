"""Replaces an export atomically: a new generation is written, and then the record that names it."""

import os
import re
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from pyarrow import fs

from ctr_models.bundle import list_scoring_files
from ctr_models.common import files
from ctr_models.common.records import save_record
from jobs.serving.export_record import RECORD_FILE, ExportRecord, load_export_record
from jobs.storage.lock import acquire_lock
from schemas.errors import UserError

_GENERATION_NAME = re.compile("generation-[0-9a-f]{32}")


class ExportDirectory:
    """A local directory or a URL. Files that are not of an export are left alone."""

    def __init__(self, location: str) -> None:
        self.location = location

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        filesystem, path = files.resolve_location(self.location)
        if files.exists(self.location) and filesystem.get_file_info(path).is_file:
            raise UserError(f"--output {self.location} is a file. Use a directory.")
        with acquire_lock(f"{self.location}/export.lock"):
            yield

    def find_record(self, fingerprint: str) -> ExportRecord | None:
        """Return the record if the directory has a complete export with `fingerprint`."""
        with suppress(UserError):
            record = load_export_record(self.location)
            expected_names = {name for file_names in record.tables.values() for name in file_names}
            has_tables = expected_names <= files.list_files(f"{self.location}/{record.generation}").keys()
            if record.fingerprint == fingerprint and has_tables:
                return record
        return None

    @contextmanager
    def create_generation(self) -> Iterator[tuple[str, str]]:
        """Yield the name of a new generation and a local directory for its files. Call `commit` inside the block.

        Every generation that the record does not name is then removed: the old one, or the new one after an error.
        """
        generation = f"generation-{uuid.uuid4().hex}"
        with ExitStack() as stack:
            stack.callback(self._remove_unused_generations, generation)
            parent = stack.enter_context(tempfile.TemporaryDirectory()) if "://" in self.location else self.location
            directory = f"{parent}/{generation}"
            os.makedirs(directory)
            yield generation, directory

    def add_bundle(self, bundle: str, generation: str) -> str:
        """Copy `bundle`, unless this directory is inside it, and return its path relative to this directory."""
        if self.location.startswith(f"{bundle}/"):
            return "/".join([".."] * self.location.removeprefix(bundle).count("/"))
        for name in list_scoring_files(bundle):
            _copy_file(f"{bundle}/{name}", f"{self.location}/{generation}/bundle/{name}")
        return f"{generation}/bundle"

    def commit(self, record: ExportRecord, local_directory: str) -> None:
        generation_location = f"{self.location}/{record.generation}"
        for name in files.list_files(local_directory) if local_directory != generation_location else ():
            _copy_file(f"{local_directory}/{name}", f"{generation_location}/{name}")
        save_record(f"{self.location}/{RECORD_FILE}", record)

    def _remove_unused_generations(self, new_generation: str) -> None:
        """A loaded Ranker keeps its mapped files, and one that is loading starts again."""
        try:
            current = load_export_record(self.location).generation
        except UserError:
            # A record that this release cannot read may still name a generation that is served.
            current = None
        for name in files.list_directories(self.location):
            is_unused = name != current if current else name == new_generation
            if is_unused and _GENERATION_NAME.fullmatch(name):
                files.remove_path(f"{self.location}/{name}")


def _copy_file(source: str, destination: str) -> None:
    (source_filesystem, source_path), (filesystem, path) = map(files.resolve_location, (source, destination))
    filesystem.create_dir(os.path.dirname(path))
    fs.copy_files(source_path, path, source_filesystem, filesystem)
