"""The cases of deltalake's `write_deltalake` that can be written as aligned files at once."""

import os
import re
import tempfile
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import deltalake
import pyarrow as pa
from deltalake.exceptions import DeltaError
from deltalake.transaction import AddAction, create_table_with_add_actions

from lakehouse_offload.errors import UnsupportedError
from lakehouse_offload.formats.delta.actions import add_action
from lakehouse_offload.formats.delta.store import TableStore
from lakehouse_offload.formats.delta.writer import DeltaWriter
from lakehouse_offload.model.columns import Column, find_column
from lakehouse_offload.settings import Settings
from lakehouse_offload.writing.files import FileLayout
from lakehouse_offload.writing.statistics import leaves_of


@dataclass(frozen=True)
class WriteOptions:
    """The keyword arguments of `deltalake.write_deltalake`."""

    partition_by: list[str] | None
    mode: str
    name: str | None
    description: str | None
    configuration: Mapping[str, str | None] | None
    schema_mode: str | None
    storage_options: dict[str, str] | None
    predicate: str | None
    target_file_size: int | None
    writer_properties: deltalake.WriterProperties | None
    commit_properties: deltalake.CommitProperties | None
    post_commithook_properties: deltalake.PostCommitHookProperties | None


def write_new_table(
    uri: str, rows: pa.RecordBatchReader, options: WriteOptions, settings: Settings
) -> bool:
    """Create the table with its rows in one commit; or read no row and return False."""
    if options.predicate or options.mode not in ("error", "append", "overwrite", "ignore"):
        return False
    with tempfile.TemporaryDirectory() as folder:
        model = _model(folder, rows.schema, options.partition_by, options.configuration)
        if model is None or not _can_be_created(model, f"{folder}/again", options):
            return False
        writer = DeltaWriter(model, settings)
        is_uri = re.match(r"[A-Za-z][A-Za-z0-9+.-]*:/", uri)
        root = TableStore(uri, {}).root if is_uri else os.path.abspath(os.path.expanduser(uri))
        writer.data_folder, writer.storage_options = root, options.storage_options or {}
        if writer.source.column_mapping != "none" or not _can_write(writer, removes_rows=False):
            return False
        _create(uri, model, _written(writer, rows, options), options)
    return True


def write_to_table(
    table: deltalake.DeltaTable,
    rows: pa.RecordBatchReader,
    options: WriteOptions,
    settings: Settings,
) -> bool:
    """Append or overwrite; or read no row and return False."""
    if options.predicate or options.mode not in ("append", "overwrite"):
        return False
    writer = DeltaWriter(table, settings)
    if not (_keeps_metadata(table, options) and _can_write(writer, options.mode == "overwrite")):
        return False
    with tempfile.TemporaryDirectory() as folder:
        model = _model(folder, rows.schema)
        if model is None or (options.schema_mode and model.schema() != table.schema()):
            return False
        if _shape(DeltaWriter(model, settings).source.columns) != _shape(writer.source.columns):
            return False
    table.create_write_transaction(
        [*_written(writer, rows, options)],
        options.mode,
        table.schema(),
        list(writer.source.partition_columns),
        commit_properties=options.commit_properties,
        post_commithook_properties=options.post_commithook_properties,
    )
    return True


def _model(
    folder: str,
    schema: pa.Schema,
    partition_by: list[str] | None = None,
    configuration: Mapping[str, str | None] | None = None,
) -> deltalake.DeltaTable | None:
    """Have deltalake make an empty local table, and so apply its own checks and type rules."""
    try:
        deltalake.write_deltalake(
            f"{folder}/model",
            pa.RecordBatchReader.from_batches(schema, []),
            partition_by=partition_by,
            configuration=configuration,
        )
    except Exception:  # It raises the same again, about the real table.
        return None
    return deltalake.DeltaTable(f"{folder}/model")


def _can_be_created(model: deltalake.DeltaTable, folder: str, options: WriteOptions) -> bool:
    """deltalake is stricter about table properties when it is given finished files."""
    try:
        _create(folder, model, [], replace(options, storage_options=None))
    except DeltaError:
        return False
    return True


def _create(
    uri: str, model: deltalake.DeltaTable, actions: list[AddAction], options: WriteOptions
) -> None:
    create_table_with_add_actions(
        uri,
        model.schema(),
        actions,
        partition_by=options.partition_by,
        name=options.name,
        description=options.description,
        configuration=options.configuration,
        storage_options=options.storage_options,
        commit_properties=options.commit_properties,
        post_commithook_properties=options.post_commithook_properties,
    )


def _keeps_metadata(table: deltalake.DeltaTable, options: WriteOptions) -> bool:
    metadata = table.metadata()
    kept_partitioning = [] if options.schema_mode == "overwrite" else metadata.partition_columns
    partition_by = kept_partitioning if options.partition_by is None else options.partition_by
    return (
        partition_by == metadata.partition_columns
        and options.schema_mode in (None, "merge", options.mode == "overwrite" and "overwrite")
        and options.name in (None, metadata.name)
        and options.description in (None, metadata.description)
        and (options.configuration or {}).items() <= metadata.configuration.items()
    )


def _can_write(writer: DeltaWriter, removes_rows: bool) -> bool:
    source = writer.source
    try:
        _ = writer.store
    except UnsupportedError:
        return False
    keys = (find_column(source.columns, (name,)) for name in source.partition_columns)
    return not (
        writer.refusal()
        or writer.rule(removes_rows)
        or len(source.partition_columns) == len(source.columns)
        or any(key.children or key.type in (pa.binary(), pa.null()) for key in keys)
        or (removes_rows and any(map(writer.file_refusal, source.tasks())))
    )


def _shape(columns: Sequence[Column], named: bool = True) -> dict[Any, Any]:
    """Return names and types, without order, nullability or metadata."""
    return {
        column.name if named else position: (
            column.type.id,
            _shape(column.children, pa.types.is_struct(column.type)) or column.type,
        )
        for position, column in enumerate(columns)
    }


def _written(
    writer: DeltaWriter, rows: pa.RecordBatchReader, options: WriteOptions
) -> list[AddAction]:
    files = writer.write(rows, f"part-{uuid.uuid4()}", layout=_layout(writer, options))
    return [add_action(new, writer.data_folder, writer.configuration, True) for new in files]


def _layout(writer: DeltaWriter, options: WriteOptions) -> FileLayout:
    properties = options.writer_properties or deltalake.WriterProperties()
    default = writer.configuration.get("delta.parquet.compression.codec", "snappy")
    codec, _, level = (properties.compression or default).rstrip(")").partition("(")
    layout = writer.layout_with(codec)

    def wants_bloom_filter(path: tuple[str, ...]) -> bool:
        own = (properties.column_properties or {}).get(".".join(path))
        candidates = (own, properties.default_column_properties)
        bloom = next(filter(None, (c and c.bloom_filter_properties for c in candidates)), None)
        return bool(bloom and bloom.set_bloom_filter_enabled)

    paths = (tuple(column.name for column in lineage) for lineage in leaves_of(layout.columns))
    return replace(
        layout,
        level=int(level) if level else None,
        file_bytes=options.target_file_size or layout.file_bytes,
        max_rows=properties.max_row_group_size,
        bloom_paths=frozenset(filter(wants_bloom_filter, paths)),
    )
