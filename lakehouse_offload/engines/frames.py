"""The public functions that hand a table to an engine, which is imported only when called."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pyarrow.compute as pc

from lakehouse_offload.engines.arrow.dataset import SourceDataset
from lakehouse_offload.engines.shipping import DEFAULT_TASK_BYTES, portable_scan
from lakehouse_offload.extras import require
from lakehouse_offload.formats.tables import source_of

if TYPE_CHECKING:
    import dask.dataframe as dd
    import polars as pl
    from pyspark.sql import DataFrame, SparkSession


def to_dataset(table: Any) -> SourceDataset:
    """Return the table's current rows as a pyarrow Dataset, for DuckDB, Polars and pyarrow."""
    return table if isinstance(table, SourceDataset) else SourceDataset(source_of(table))


def to_polars(table: Any) -> "pl.LazyFrame":
    """Return the table as a LazyFrame whose projections, filters and limits are offloaded."""
    require("polars", extra="polars")
    from lakehouse_offload.engines.polars.frame import lazy_frame

    return lazy_frame(to_dataset(table))


def to_dask(
    table: Any,
    columns: Sequence[str] | None = None,
    filter: pc.Expression | None = None,
    *,
    task_bytes: int = DEFAULT_TASK_BYTES,
) -> "dd.DataFrame":
    """Return the table's current rows as a Dask DataFrame whose selections are offloaded.

    `filter` follows pyarrow's rules. A partition reads about `task_bytes` of Parquet.
    """
    require("dask", extra="dask")
    require("pandas", extra="dask")
    from lakehouse_offload.engines.dask.frame import dask_frame

    return dask_frame(portable_scan(to_dataset(table), columns, filter, task_bytes))


def to_spark(
    table: Any,
    columns: Sequence[str] | None = None,
    filter: pc.Expression | None = None,
    *,
    spark: "SparkSession | None" = None,
    task_bytes: int = DEFAULT_TASK_BYTES,
) -> "DataFrame":
    """Return the table's current rows as a Spark DataFrame whose filters are offloaded.

    Spark does not tell a Python source which columns a query needs, so name them in `columns`.
    `filter` follows pyarrow's rules. `spark` defaults to the active session.
    """
    require("pyspark", extra="spark")
    require("pandas", extra="spark")
    from lakehouse_offload.engines.spark.source import spark_frame

    return spark_frame(portable_scan(to_dataset(table), columns, filter, task_bytes), spark)
