"""Trains on a feature table whose files are each listed several times, to simulate a larger table.

`python -m benchmarks.repeated_table STORE REPEAT_COUNT SETTING...` prints the bundle's directory.
"""

import sys

from jobs.feature_table.catalog import load_manifest
from jobs.storage.store import Store
from jobs.training.runs import train_model
from schemas.loading import load_spec

if __name__ == "__main__":
    spec, store = load_spec("avito", sys.argv[3:]), Store(sys.argv[1])
    manifest = load_manifest(spec, store)
    files = [file for file in manifest.files for _ in range(int(sys.argv[2]))]
    print(train_model(spec, store, manifest.model_copy(update={"files": files}), update_latest=False))
