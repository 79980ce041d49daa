"""The daemon from which a local Spark session forks its Python workers. It performs their start-up work once."""

import gc
import os
import re
import sys
from importlib import import_module

from ctr_models.common.memory import reuse_freed_memory

_SPARK_ARCHIVE_PATTERN = re.compile(r"/(pyspark|py4j-[^/]*)\.zip$|\.jar$")


def main() -> None:
    # Spark prepends its archives to the path. The installed package has the same code, with cached bytecode.
    sys.path[:] = [entry for entry in sys.path if not _SPARK_ARCHIVE_PATTERN.search(entry)]
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    reuse_freed_memory()
    for name in ("pandas", "pyarrow.compute", "pyarrow.parquet", "pyspark.worker"):
        import_module(name)
    # A worker runs the garbage collector after each task, which would otherwise traverse all these modules.
    gc.freeze()
    import_module("pyspark.daemon").manager()


if __name__ == "__main__":
    main()
