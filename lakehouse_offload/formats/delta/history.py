"""Reads from the Delta log itself the few things that deltalake does not show."""

import json
import posixpath
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from lakehouse_offload.errors import UnreadableError
from lakehouse_offload.formats.delta.source import DeltaSource

PartitionValues = dict[str, str | None]


def logged_partition_values(source: DeltaSource) -> dict[str, PartitionValues]:
    """Return each live file's partition values as they were spelt, by its path in the log.

    Readers differ on empty strings, binaries and time zones, so a rewrite must not respell them.
    """
    missing = {task.log_path for task in source.tasks()}
    found = {}
    actions = _file_actions(source, "add")
    while missing and (action := next(actions, None)):
        if action["path"] in missing:
            missing.remove(action["path"])
            found[action["path"]] = dict(action["partitionValues"])
    if missing:
        raise UnreadableError(f"the log of {source.name} has no entry for {min(missing)}")
    return found


def logged_names(source: DeltaSource) -> set[str]:
    """Return the base name of each data file in any version that the log still holds."""
    actions = _file_actions(source, "add", "remove")
    return {posixpath.basename(unquote(action["path"])) for action in actions}


def commit_text(source: DeltaSource, version: int) -> bytes | None:
    """Return the log's entry for a version, or None if there is none."""
    filesystem, path = source.store.resolve(f"{source.root}/_delta_log/{version:020}.json")
    try:
        with filesystem.open_input_stream(path) as stream:
            return bytes(stream.read())
    except OSError:
        return None


def _file_actions(source: DeltaSource, *kinds: str) -> Iterator[dict[str, Any]]:
    """Yield actions, the newest files of the log first and checkpoints' sidecars last."""
    filesystem, folder = source.store.resolve(f"{source.root}/_delta_log")
    try:
        listed = filesystem.get_file_info(fs.FileSelector(folder, recursive=True))
        files = [
            (info.base_name if not in_sidecars else "", info.path)
            for info in listed
            if (in_sidecars := "/_sidecars/" in info.path) or info.base_name[:20].isdecimal()
            if info.is_file and info.path.endswith((".json", ".parquet"))
        ]
        for _, path in sorted(files, reverse=True):
            with filesystem.open_input_file(path) as stream:
                for row in _rows(stream, path, kinds):
                    yield from (row[kind] for kind in kinds if row.get(kind))
    except (OSError, ValueError) as error:
        raise UnreadableError(f"cannot read the log of {source.name}: {error}") from error


def _rows(stream: pa.NativeFile, path: str, kinds: tuple[str, ...]) -> Iterator[dict[str, Any]]:
    if path.endswith(".json"):
        yield from (json.loads(line) for line in stream.read().splitlines() if line.strip())
        return
    columns = [f"{kind}.{field}" for kind in kinds for field in ("path", "partitionValues")]
    for batch in pq.ParquetFile(stream).iter_batches(columns=columns):
        yield from batch.to_pylist()
