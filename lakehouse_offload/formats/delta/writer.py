"""Where a Delta table wants new files, and how to commit them without doubling a row."""

import json
import re
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from urllib.parse import quote, unquote

import deltalake
import pyarrow as pa
import pyarrow.parquet as pq
from deltalake.transaction import AddAction, CommitProperties, RemoveAction, Transaction

from lakehouse_offload.errors import (
    ConflictError,
    UnknownOutcomeError,
    UnreadableError,
    UnsupportedError,
)
from lakehouse_offload.formats.delta.actions import add_action, can_be_removed, partition_texts
from lakehouse_offload.formats.delta.history import (
    PartitionValues,
    commit_text,
    logged_names,
    logged_partition_values,
)
from lakehouse_offload.formats.delta.host import storage_options_of
from lakehouse_offload.formats.delta.source import DeltaFileTask, DeltaSource, reading_log
from lakehouse_offload.model.columns import Column, find_column
from lakehouse_offload.model.source import FileTask
from lakehouse_offload.settings import Settings
from lakehouse_offload.writing.change import Change, StaleFilesError, commit_attempts
from lakehouse_offload.writing.files import FileLayout, codec_named, size_setting
from lakehouse_offload.writing.outputs import OutputStore, store_for_delta
from lakehouse_offload.writing.partitions import Partition
from lakehouse_offload.writing.table import TableWriter, for_rewriting

# Moving rows between files upsets none of these, and deltalake can commit under each.
_REWRITABLE_FEATURES = {
    "appendOnly",
    "changeDataFeed",
    "checkConstraints",
    "columnMapping",
    "deletionVectors",
    "domainMetadata",
    "generatedColumns",
    "inCommitTimestamp",
    "invariants",
    "timestampNtz",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
    "variantType-preview",
}
_RULE_KEYS = (b"delta.invariants", b"delta.generationExpression")
_FILE_BYTES = 100 << 20


def reloaded(table: deltalake.DeltaTable) -> deltalake.DeltaTable:
    """Return another handle on the table, at its latest version."""
    with reading_log(table.table_uri):
        return deltalake.DeltaTable(table.table_uri, storage_options=storage_options_of(table))


class DeltaWriter(TableWriter):
    """Changes the version that `table` has loaded. A partition's value is the log's
    `partitionValues`."""

    source: DeltaSource

    def __init__(self, table: deltalake.DeltaTable, settings: Settings) -> None:
        self.source = DeltaSource(table, for_rewriting(settings))
        metadata = table.metadata()
        self.table_id = str(metadata.id)
        self.data_folder = self.source.root
        self.is_partitioned = bool(self.source.partition_columns)
        self.configuration: dict[str, str] = metadata.configuration
        self.storage_options = storage_options_of(table)
        self._protocol = table.protocol()
        self._table = table

    @cached_property
    def store(self) -> OutputStore:
        return store_for_delta(self.data_folder, self.storage_options, self.source.settings)

    @cached_property
    def layout(self) -> FileLayout:
        codec = self.configuration.get("delta.parquet.compression.codec")
        return self.layout_with(codec or self._codec_in_use())

    @property
    def file_bytes(self) -> int:
        return size_setting(self.configuration, "delta.targetFileSize") or _FILE_BYTES

    def layout_with(self, codec: str) -> FileLayout:
        return FileLayout(
            columns=[
                _as_stored(column)
                for column in self.source.columns
                if column.name not in self.source.partition_columns and column.type != pa.null()
            ],
            codec=codec_named(codec),
            file_bytes=self.file_bytes,
        )

    def refusal(self) -> str | None:
        features = set(self._protocol.writer_features or ())
        if self._protocol.min_writer_version == 6:
            features.add("identityColumns")
        if unknown := sorted(features - _REWRITABLE_FEATURES):
            return f"a rewrite could not honour the Delta writer feature {', '.join(unknown)}"
        if self._protocol.min_writer_version > 7:
            return f"it needs Delta writer version {self._protocol.min_writer_version}"
        if re.search(r'[tT]ype":"variant"', self._table.schema().to_json()):
            return "it has a variant column"
        return None

    def rule(self, removes_rows: bool) -> str | None:
        """Name a rule of the table that a change of rows made here would not be checked against."""
        if any(key.lower().startswith("delta.constraints.") for key in self.configuration):
            return "constraints"
        if any(map(_has_rule, self.source.columns)):
            return "invariants or generated columns"
        for key in ("delta.appendOnly", "delta.enableChangeDataFeed") if removes_rows else ():
            if self.configuration.get(key, "").lower() == "true":
                return key
        return None

    def row_change_refusal(self) -> str | None:
        if reason := self.refusal():
            return reason
        if rule := self.rule(removes_rows=True):
            return f"the change would bypass its {rule}"
        if "delta.setTransactionRetentionDuration" in self.configuration:
            return "delta.setTransactionRetentionDuration would make it forget its last flush"
        options = {key.lower().removeprefix("aws_"): v for key, v in self.storage_options.items()}
        if str(options.get("s3_allow_unsafe_rename")).lower() == "true":
            return "with AWS_S3_ALLOW_UNSAFE_RENAME, one commit may overwrite another"
        keys = [find_column(self.source.columns, (n,)) for n in self.source.partition_columns]
        if any(key.children or key.type in (pa.binary(), pa.null()) for key in keys):
            return "readers differ on how the values of one of its partition columns are spelt"
        return "it has only partition columns" if len(keys) == len(self.source.columns) else None

    def file_refusal(self, task: FileTask) -> str | None:
        assert isinstance(task, DeltaFileTask)
        if task.has_deletion_vector:
            return "the file has a deletion vector, which deltalake cannot name in a removal"
        if not can_be_removed(task.log_path):
            return "the log spells the file's path in a way that deltalake cannot repeat"
        return None

    def partition_of(self, task: FileTask) -> Partition:
        assert isinstance(task, DeltaFileTask)
        return _partition(self._logged_values[task.log_path] if self.is_partitioned else {})

    def marker(self, name: str) -> int | None:
        return self._table.transaction_version(name)

    def commit(self, change: Change) -> None:
        obstacle = self.refusal() or next(filter(None, map(self.file_refusal, change.removed)), "")
        if change.changes_rows and (rule := self.rule(bool(change.removed))):
            obstacle = f"the change would bypass its {rule}"
        if obstacle:
            raise UnsupportedError(f"cannot commit to {self.source.name}: {obstacle}")
        actions = self._actions(change)
        properties = CommitProperties(
            custom_metadata={"offloadCommit": change.stem, "isBlindAppend": False},
            max_commit_retries=0,
            app_transactions=[Transaction(*change.marker)] if change.marker else None,
        )
        for _ in commit_attempts(self.source.name):
            head = reloaded(self._table)
            self._check_unchanged(DeltaWriter(head, self.source.settings), change)
            try:
                partition_by = list(self.source.partition_columns)
                head.create_write_transaction(
                    actions, "append", head.schema(), partition_by, commit_properties=properties
                )
                return
            except Exception as error:
                # With retries off there is one version that this commit can have become.
                winner = commit_text(self.source, head.version() + 1)
                if not winner:
                    raise UnknownOutcomeError(
                        f"the store did not confirm the commit to {self.source.name}: {error}; "
                        "the new files were kept in case it takes effect"
                    ) from error
                if f'"{change.stem}"'.encode() in winner:
                    return

    def folders(self) -> list[str]:
        return [self.data_folder]

    def referenced_names(self) -> set[str]:
        return logged_names(self.source)

    def _actions(self, change: Change) -> list[AddAction | RemoveAction]:
        now_ms = time.time_ns() // 10**6
        actions: list[AddAction | RemoveAction] = [
            add_action(new, self.data_folder, self.configuration, change.changes_rows)
            for new in change.added
        ]
        for task in change.removed:
            assert isinstance(task, DeltaFileTask)
            path, values = unquote(task.log_path), self.partition_of(task).value
            actions.append(RemoveAction(path, change.changes_rows, now_ms, task.size_bytes, values))
        return actions

    def _check_unchanged(self, head: "DeltaWriter", change: Change) -> None:
        name = change.marker[0] if change.marker else None
        if (
            (change.changes_rows and head.source.version != self.source.version)
            or (name and head.marker(name) != self.marker(name))
            or head._definition() != self._definition()
        ):
            raise ConflictError(f"another writer changed {self.source.name} first")
        whole = {task.location for task in head.source.tasks() if not head.file_refusal(task)}
        if stale := {task.location for task in change.removed} - whole:
            raise StaleFilesError(stale)

    def _definition(self) -> object:
        mapping, partitioning = self.source.column_mapping, self.source.partition_columns
        schema = json.loads(self._table.schema().to_json())
        return self.table_id, schema, mapping, partitioning, self.refusal()

    @cached_property
    def _logged_values(self) -> dict[str, PartitionValues]:
        return logged_partition_values(self.source)

    def _codec_in_use(self) -> str:
        """A Delta table seldom names its codec, so follow its largest file."""
        largest = max(self.source.tasks(), key=lambda task: task.size_bytes, default=None)
        if largest is None:
            return "snappy"
        filesystem, path = self.source.store.resolve(largest.location)
        try:
            footer = pq.read_metadata(path, filesystem=filesystem)
        except (OSError, pa.ArrowException) as error:
            raise UnreadableError(f"cannot read {largest.location}: {error}") from error
        codec = footer.row_group(0).column(0).compression if footer.num_row_groups else "snappy"
        return "lz4" if codec in ("UNKNOWN", "LZ4_HADOOP") else str(codec)

    def _partition_keys(self, batch: pa.RecordBatch) -> list[pa.Array]:
        return [batch.column(name) for name in self.source.partition_columns]

    def _partitions(self, keys: Sequence[pa.Array]) -> list[Partition]:
        names = self._stored_partition_names
        rows = zip(*map(partition_texts, keys), strict=True) if keys else [()]
        return [_partition(dict(zip(names, row, strict=True))) for row in rows]

    def _new_location(self, name: str, partition: Partition | None) -> str:
        if partition is None:
            return f"{self.data_folder}/{name}"
        values = ((column, partition.value.get(column)) for column in self._stored_partition_names)
        folders = (
            f"{quote(column, safe='')}={quote(text or '__HIVE_DEFAULT_PARTITION__', safe='')}"
            for column, text in values
        )
        return "/".join([self.data_folder, *folders, name])

    @cached_property
    def _stored_partition_names(self) -> list[str]:
        names = self.source.partition_columns
        return [find_column(self.source.columns, (name,)).stored_names[0] for name in names]


def _partition(values: PartitionValues) -> Partition:
    return Partition(frozenset(values.items()), values)


def _as_stored(column: Column) -> Column:
    """Files carry field ids under either kind of column mapping."""
    field_id = (column.field.metadata or {}).get(b"delta.columnMapping.id")
    children = tuple(map(_as_stored, column.children))
    return replace(column, field_id=field_id and int(field_id), children=children)


def _has_rule(column: Column) -> bool:
    metadata = column.field.metadata or {}
    return any(key in metadata for key in _RULE_KEYS) or any(map(_has_rule, column.children))
