"""The Spark engine.

Each block is one row of a DataFrame, with its table in Arrow IPC format. This avoids converting every data row at
every stage, and lets one stage send to several later ones. If all tasks share a local directory, the tables are spilled
there and only their locations are shuffled, as Spark would copy them several times.
"""

import pickle
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial, reduce
from typing import Any

import pyarrow as pa
from pyspark import StorageLevel
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema

from jobs.engines.job import (
    Blocks,
    Job,
    ShuffleBlock,
    StageAbortedError,
    TaskFunction,
    deserialize_table,
    read_spilled_table,
    serialize_table,
)
from jobs.engines.spark.session import create_local_scratch_directory, get_session
from schemas.errors import UserError

# A block's table is either inline in `payload`, or in a spill file at `path`. `topic` is pickled. A row without a stage
# is for the driver: its `payload` is the pickled results of a task, and the names of the stages that it sent blocks to.
_BLOCK_SCHEMA = pa.schema(
    {
        "stage": pa.string(),
        "partition": pa.int32(),
        "topic": pa.binary(),
        "payload": pa.binary(),
        "path": pa.string(),
        "offset": pa.int64(),
        "size": pa.int64(),
    }
)
_SPARK_BLOCK_SCHEMA = from_arrow_schema(_BLOCK_SCHEMA)
_MAX_BLOCK_ROWS = 65_536
# Each Python worker holds a copy.
_MAX_BROADCAST_BYTES = 128 << 20

type _Batches = Iterable[pa.RecordBatch]


class SparkJob(Job):
    """Runs each stage as one Spark job, and keeps its blocks on the executors' disks."""

    def __init__(self) -> None:
        super().__init__()
        self._spark = get_session()
        self.parallelism, self.max_broadcast_bytes = self._spark.sparkContext.defaultParallelism, _MAX_BROADCAST_BYTES
        self._spill_directory = self.enter_context(create_local_scratch_directory())
        self._blocks_by_stage: dict[str, list[DataFrame]] = defaultdict(list)

    def run_stage(self, stage: str, partition_count: int, function: TaskFunction) -> list[Any]:
        def run_task(batches: _Batches) -> Iterable[object]:
            return function(*_read_partition(batches))

        # A marker row without a topic ensures that each partition runs and knows its index.
        blocks = self._blocks_by_stage.pop(stage, [])
        rows = self._spark.range(0, partition_count, 1, 1 if blocks else partition_count)
        rows = rows.selectExpr("int(id) AS `partition`")
        if blocks:
            rows = reduce(DataFrame.union, blocks).unionByName(rows, allowMissingColumns=True)
            rows = rows.repartitionById(partition_count, "partition")
        return self._run_tasks(rows, run_task)

    def run_sql_stage(
        self,
        stage: str,
        input_schema: pa.Schema,
        passed_count: int,
        expressions: Sequence[tuple[str, str | None]],
        output_schema: pa.Schema,
        consume: Callable[[Iterator[pa.Table]], Iterable[object]],
    ) -> list[Any]:
        """Evaluate Spark SQL on the blocks of `stage`, without a shuffle, and pass each task's rows to `consume`.

        Args:
            passed_count: This many leading columns are copied to the output. The expressions can name only the others.
            expressions: Pairs of a value and its failure, if any. The output has the failure first.
        """
        if not (blocks := self._blocks_by_stage.pop(stage, [])):
            return []
        # `mapInArrow` rejects column names that contain dots or backticks. No table's column can have these names.
        names = [f"_c0_{index}" for index in range(max(len(input_schema), len(output_schema)))]
        spark_schema = from_arrow_schema(pa.schema(zip(names, input_schema.types, strict=False)), True)
        arrow_schema = to_arrow_schema(spark_schema, timezone="UTC")

        def read_rows(batches: _Batches) -> Iterator[pa.RecordBatch]:
            for batch in batches:
                for row in batch.to_pylist():
                    yield from _make_loader(row)().rename_columns(arrow_schema.names).cast(arrow_schema).to_batches()

        def run_task(batches: _Batches) -> Iterable[object]:
            return consume(pa.table(batch.rename_columns(output_schema.names)).cast(output_schema) for batch in batches)

        rows = reduce(DataFrame.union, blocks).mapInArrow(read_rows, spark_schema)
        rows = rows.toDF(*names[:passed_count], *input_schema.names[passed_count:])
        columns = [F.col(name) for name in names[:passed_count]]
        for value, failure in expressions:
            checked_columns = [F.expr(failure), F.when(F.expr(failure).isNull(), F.expr(value))] if failure else []
            columns += checked_columns or [F.expr(value)]
        return self._run_tasks(rows.select(*columns).toDF(*names[: len(columns)]), run_task)

    def broadcast[Value](self, value: Value) -> Callable[[], Value]:
        variable = self._spark.sparkContext.broadcast(value)
        self.callback(variable.destroy)
        return lambda: variable.value

    def _run_tasks(self, rows: DataFrame, function: Callable[[_Batches], Iterable[object]]) -> list[Any]:
        outputs = rows.mapInArrow(partial(_write_outputs, function, self._spill_directory), _SPARK_BLOCK_SCHEMA)
        self.callback(outputs.persist(StorageLevel.DISK_ONLY).unpersist)
        reports = [pickle.loads(row.payload) for row in outputs.where("stage IS NULL").select("payload").collect()]
        results = [result for task_results, _ in reports for result in task_results]
        for result in results:
            if isinstance(result, UserError | StageAbortedError):
                raise result
        for stage in {stage for _, stages in reports for stage in stages}:
            self._blocks_by_stage[stage].append(outputs.where(F.col("stage") == stage))
        return results


def _write_outputs(
    function: Callable[[_Batches], Iterable[object]], spill_directory: str | None, batches: _Batches
) -> Iterator[pa.RecordBatch]:
    """Run `function`. Yield one row for each block of at most `_MAX_BLOCK_ROWS` rows, then the row for the driver."""
    path, results, stages, spilled_rows = f"{spill_directory}/{uuid.uuid4().hex}", [], set(), []
    with pa.OSFile(path, "wb") if spill_directory else nullcontext() as spill_file:
        try:
            for output in function(batches):
                if not isinstance(output, ShuffleBlock):
                    results.append(output)
                    continue
                stages.add(stage := str(output.stage))
                address = {"stage": stage, "partition": output.partition, "topic": pickle.dumps(output.topic)}
                for start in range(0, max(len(output.table), 1), _MAX_BLOCK_ROWS):
                    buffer = serialize_table(output.table.slice(start, _MAX_BLOCK_ROWS))
                    if spill_file:
                        location = {"path": path, "offset": spill_file.tell(), "size": spill_file.write(buffer)}
                        spilled_rows.append(address | location)
                    else:
                        yield pa.RecordBatch.from_pylist([address | {"payload": buffer.to_pybytes()}], _BLOCK_SCHEMA)
        except UserError as error:
            results = [UserError(str(error))]
        except StageAbortedError as error:
            results = [error]
    yield pa.RecordBatch.from_pylist([*spilled_rows, {"payload": pickle.dumps((results, stages))}], _BLOCK_SCHEMA)


def _read_partition(batches: _Batches) -> tuple[int, Blocks]:
    """Return the index of the partition that `batches` belong to, and its blocks."""
    partition, blocks = None, defaultdict(list)
    for batch in batches:
        for row in batch.to_pylist():
            partition = row["partition"]
            if row.get("topic"):
                blocks[pickle.loads(row["topic"])].append(_make_loader(row))
    assert partition is not None
    return partition, blocks


def _make_loader(row: dict[str, Any]) -> Callable[[], pa.Table]:
    if row["path"]:
        return partial(read_spilled_table, row["path"], row["offset"], row["size"])
    return partial(deserialize_table, row["payload"])
