"""Unpack a copy of the store that commit 3492bc0 wrote. `generate.py` made the archive, which must not change.

release = unpack_release(tmp_path)
clickmill("features", *release.arguments)

shop.yaml       the spec: `impressions` and `visits` in daily files, and the undated joined table `ads`
store/          refreshed for 2024-03-03 (version 1), 03-04 (quarantined, no clicks) and 03-05 (version 2, the
                champion, warm-started from version 1). It also contains one bundle of every model, made by `train`.
data/           the raw files of 03-03 to 03-05, and `ads.csv`, whose prices rose by 0.5 before 03-04 was built
rotated/        the raw files of 03-01 and 03-02, which were removed from data/ before 03-05 was refreshed
next_day/       the raw files of 03-06
requests.csv    unlabelled pages of 03-06, for `score`
expected/       feature rows and scores, computed by that commit
"""

import json
import os
import shutil
import tarfile
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet as pq

from jobs.storage.store import Store
from schemas.loading import load_spec

ARCHIVE = Path(__file__).with_name("3492bc0.tar.xz")
QUARANTINED_DATE, LAST_DATE, NEXT_DATE = "2024-03-04", "2024-03-05", "2024-03-06"
DAY_COUNT, IMPRESSIONS_PER_DAY, VISITS_PER_DAY = 5, 1200, 150


@dataclass(frozen=True)
class ReleaseFixture:
    root: Path

    @property
    def spec_file(self):
        return str(self.root / "shop.yaml")

    @property
    def data(self):
        return str(self.root / "data")

    @property
    def store(self):
        return Store(str(self.root / "store"))

    @property
    def store_arguments(self):
        """The arguments of commands that read no raw files."""
        return [self.spec_file, "--store", self.store.root]

    @property
    def arguments(self):
        return [*self.store_arguments, "--data", self.data]

    def load_spec(self, *overrides):
        return load_spec(self.spec_file, overrides)

    def get_bundles(self):
        """Return the bundle directory of each model name."""
        paths = json.loads((self.root / "expected/bundles.json").read_text())
        return {name: self.root / path for name, path in paths.items()}

    def read_expected(self, name):
        return pq.read_table(self.root / f"expected/{name}.parquet")

    def deliver_next_day(self):
        shutil.copytree(self.root / "next_day", self.data, dirs_exist_ok=True)


def unpack_release(directory, preserve_raw_mtimes=True):
    """Without `preserve_raw_mtimes`, the raw files' mtimes differ from those that the store recorded, as after `cp`.

    The store's own files always get the current time, so that retention does not depend on the archive's age.
    """
    root = Path(directory) / "release"
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(root, filter="data")
    for path in (root / "store" if preserve_raw_mtimes else root).rglob("*"):
        os.utime(path)
    return ReleaseFixture(root)
