"""The public functions that take a table of any format."""

import os
from collections.abc import Mapping
from typing import Any, overload

import deltalake
from pyiceberg.table import Table

from lakehouse_offload.api.delta import table as delta
from lakehouse_offload.api.iceberg import table as iceberg
from lakehouse_offload.engines.arrow.dataset import SourceDataset
from lakehouse_offload.errors import InvalidInputError
from lakehouse_offload.formats.parquet.source import ParquetSource

Properties = Mapping[str, str] | None


@overload
def offload(table: Table, properties: Properties = None) -> iceberg.OffloadedTable: ...
@overload
def offload(table: deltalake.DeltaTable, properties: Properties = None) -> delta.DeltaTable: ...
def offload(table: Any, properties: Properties = None) -> Any:
    """Return a handle on a pyiceberg or deltalake table whose scans are offloaded."""
    if isinstance(table, Table):
        return iceberg.offload_table(table, properties)
    if isinstance(table, deltalake.DeltaTable):
        return delta.offload_table(table, properties)
    raise InvalidInputError(
        f"expected a pyiceberg Table or a deltalake.DeltaTable, not {type(table).__name__}"
    )


def open_parquet(
    path: str | os.PathLike[str], properties: Mapping[str, str] | None = None
) -> SourceDataset:
    """Open a Parquet file or a Hive-partitioned folder, local or on S3, as a pyarrow Dataset.

    `properties` holds `offload.*` keys, and for S3 the `s3.*` keys that pyiceberg takes.
    """
    source = ParquetSource(path, properties)
    return SourceDataset(source, source.schema)
