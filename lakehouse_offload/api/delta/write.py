"""`write_deltalake`: aligned files at once where that is safe, else deltalake's, then restriped."""

import copy
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import deltalake
import pyarrow as pa
from arro3.core import RecordBatchReader
from deltalake.exceptions import CommitFailedError, DeltaError, TableNotFoundError

from lakehouse_offload.api.delta.table import DeltaTable, offload_table
from lakehouse_offload.errors import (
    ConflictError,
    InvalidInputError,
    OffloadError,
    OffloadWarning,
    error_like,
)
from lakehouse_offload.extras import release_of
from lakehouse_offload.formats.delta.operations import DeltaOperations
from lakehouse_offload.formats.delta.source import DeltaSource
from lakehouse_offload.formats.delta.write import WriteOptions, write_new_table, write_to_table
from lakehouse_offload.maintenance.restripe import Restripe
from lakehouse_offload.settings import Settings


def write_deltalake(
    table_or_uri: str | os.PathLike[str] | deltalake.DeltaTable,
    data: Any,
    *,
    partition_by: list[str] | str | None = None,
    mode: Literal["error", "append", "overwrite", "ignore"] = "error",
    name: str | None = None,
    description: str | None = None,
    configuration: Mapping[str, str | None] | None = None,
    schema_mode: Literal["merge", "overwrite"] | None = None,
    storage_options: dict[str, str] | None = None,
    predicate: str | None = None,
    target_file_size: int | None = None,
    writer_properties: deltalake.WriterProperties | None = None,
    commit_properties: deltalake.CommitProperties | None = None,
    post_commithook_properties: deltalake.PostCommitHookProperties | None = None,
    properties: Mapping[str, str] | None = None,
) -> None:
    """Do what `deltalake.write_deltalake` does, leaving files that can be offloaded.

    `properties` takes the `offload.*` keys; they are needed only to learn the stripe size of an
    S3 gateway that does not use the default.
    """
    if mode == "overwrite" and release_of("deltalake") < (1, 7):
        # It would retry after a restripe or an OPTIMIZE, and leave the rewritten rows in place.
        commit_properties = copy.copy(commit_properties) or deltalake.CommitProperties()
        commit_properties.max_commit_retries = 0
    options = WriteOptions(
        [partition_by] if isinstance(partition_by, str) else partition_by,
        mode,
        name,
        description,
        configuration,
        schema_mode,
        storage_options,
        predicate,
        target_file_size,
        writer_properties,
        commit_properties,
        post_commithook_properties,
    )
    with _deltalake_errors():
        table = _existing(table_or_uri, storage_options, properties)
        if table is not None and mode == "ignore":
            return
        rows = _as_reader(data)
        if table is None:
            uri = str(table_or_uri)
            if not write_new_table(uri, rows, options, Settings().updated(properties)):
                deltalake.write_deltalake(uri, rows, **vars(options))
                _restripe_additions(uri, storage_options, properties, set())
            return
        DeltaOperations(table).flush_first()
        if write_to_table(table, rows, options, table.settings):
            table.update_incremental()
        else:
            before = {task.location for task in DeltaSource(table, table.settings).tasks()}
            deltalake.write_deltalake(table, rows, **vars(options))
            _restripe_additions(table, storage_options, properties, before)


def _existing(
    table_or_uri: Any, storage_options: dict[str, str] | None, properties: Mapping[str, str] | None
) -> DeltaTable | None:
    if isinstance(table_or_uri, deltalake.DeltaTable):
        return offload_table(table_or_uri, properties)
    if not isinstance(table_or_uri, str | os.PathLike):
        raise InvalidInputError("table_or_uri must be a str, Path or DeltaTable")
    try:
        return DeltaTable(table_or_uri, storage_options=storage_options, properties=properties)
    except TableNotFoundError:
        return None


def _as_reader(data: Any) -> pa.RecordBatchReader:
    try:
        if isinstance(data, Sequence) and not isinstance(data, str):
            return pa.RecordBatchReader.from_stream(
                RecordBatchReader.from_batches(data[0].schema, data)
            )
        if isinstance(data, pa.RecordBatchReader):
            return data
        return pa.RecordBatchReader.from_stream(RecordBatchReader.from_arrow(data))
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise InvalidInputError(
            f"cannot write a {type(data).__name__}: give an Arrow table, batch or stream ({error})"
        ) from error


def _restripe_additions(
    table_or_uri: Any,
    storage_options: dict[str, str] | None,
    properties: Mapping[str, str] | None,
    before: set[str],
) -> None:
    """The rows are committed by now. An error here would invite the caller to write them again."""
    try:
        if table := _existing(table_or_uri, storage_options, properties):
            Restripe(table, spared=before).run()
    except OffloadError as error:
        message = f"the rows were written, but in files that cannot be offloaded: {error}"
        warnings.warn(message, OffloadWarning, stacklevel=3)


@contextmanager
def _deltalake_errors() -> Iterator[None]:
    """Make each error ours, and still one that code written for deltalake catches."""
    try:
        yield
    except DeltaError as error:
        if isinstance(error, OffloadError):
            raise
        ours = ConflictError if isinstance(error, CommitFailedError) else InvalidInputError
        raise error_like(ours, type(error), str(error)) from error
    except InvalidInputError as error:
        raise error_like(InvalidInputError, DeltaError, str(error)) from error
