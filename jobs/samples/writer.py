"""Writes a sample's tab-separated files. It overwrites only the files of an earlier sample."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from fnmatch import fnmatchcase

import numpy as np
import pyarrow as pa
from pyarrow import fs

from ctr_models.common import files
from ctr_models.common.records import load_record_or_default, save_record
from jobs.samples.strings import ColumnValues, concat_strings
from schemas.base import VersionedRecord
from schemas.errors import UserError


class SampleRecord(VersionedRecord):
    """The files of the last sample in a directory."""

    sizes: dict[str, int] = {}  # In bytes, by file name.


class SampleWriter:
    """Appends rows to tab-separated files in `directory`."""

    def __init__(self, directory: str, header: bool) -> None:
        self.streams: dict[str, pa.NativeFile] = {}  # By file name.
        self._filesystem, self._path = files.resolve_location(directory)
        self._header = header
        self._filesystem.create_dir(self._path)

    def append_rows(self, file_name: str, columns: Mapping[str, ColumnValues]) -> None:
        if file_name not in self.streams:
            self.streams[file_name] = self._filesystem.open_output_stream(f"{self._path}/{file_name}")
            if self._header:
                self.streams[file_name].write(("\t".join(columns) + "\n").encode())
        *leading_columns, last_column = columns.values()
        if len(last_column):
            lines = concat_strings(*leading_columns, concat_strings(last_column, "\n"), separator="\t")
            # The data buffer of a string array is the concatenation of its values, up to the last offset.
            _, offsets, data = lines.buffers()
            self.streams[file_name].write(data[: int(np.frombuffer(offsets, np.int32)[len(lines)])])

    def close(self) -> None:
        for stream in self.streams.values():
            stream.close()


@contextmanager
def open_sample_writer(location: str, dataset: str, patterns: Sequence[str], header: bool) -> Iterator[SampleWriter]:
    """Write to a staging directory, and move the files to `location` only if the block succeeds.

    `patterns` must match every file that the dataset's spec reads. Raises UserError if one matches a file that the
    last sample did not write, or if `location` is not writable.
    """
    filesystem, path = files.resolve_location(location)
    record_location, staging_name = f"{location}/.{dataset}-sample.json", f".{dataset}-sample.partial"
    try:
        record = load_record_or_default(SampleRecord, record_location)
        entries = filesystem.get_file_info(fs.FileSelector(path, allow_not_found=True))
        old_files = [entry for entry in entries if any(fnmatchcase(entry.base_name, pattern) for pattern in patterns)]
        for entry in old_files:
            if not entry.is_file or record.sizes.get(entry.base_name) != entry.size:
                raise UserError(
                    f"{location}/{entry.base_name} is not from an earlier sample, or has been modified. "
                    "Move it, or choose another directory."
                )
        try:
            with closing(SampleWriter(f"{location}/{staging_name}", header)) as writer:
                yield writer
                sizes = {name: stream.tell() for name, stream in writer.streams.items()}
            for entry in old_files:
                files.remove_path(f"{location}/{entry.base_name}")
            save_record(record_location, SampleRecord(sizes=sizes))
            for name in sizes:
                filesystem.move(f"{path}/{staging_name}/{name}", f"{path}/{name}")
        finally:
            files.remove_path(f"{location}/{staging_name}")
    except OSError as error:
        raise UserError(f"Cannot write to {location}: {error}. Choose a writable directory.") from error
