"""The private names of deltalake that we rely on."""

from typing import Any

import deltalake
from deltalake._util import deprecate_positional_commit_args, encode_partition_value
from deltalake.fs import DeltaStorageHandler
from pyarrow import fs


def storage_options_of(table: deltalake.DeltaTable) -> dict[str, str]:
    return dict(table._storage_options or {})


def share_state(table: deltalake.DeltaTable, wrapper: deltalake.DeltaTable) -> None:
    """Make `wrapper` a second handle on `table`: both move when either loads a version."""
    wrapper._table = table._table
    wrapper._storage_options = table._storage_options


def latest_version(table: deltalake.DeltaTable) -> int:
    return table._table.get_latest_version()


def files_ruled_out(table: deltalake.DeltaTable, predicate: Any) -> set[str]:
    """Return the unquoted log paths of the files that a `file_pruning_predicate` skips."""
    kept = table._table.files(table._encode_file_pruning_predicate(predicate))
    return set(table._table.files("true")).difference(kept)


def value_text(value: Any) -> str:
    """Spell a filter's value as deltalake does."""
    return encode_partition_value(value)


def commit_arguments(positional: tuple[Any, ...], properties: Any, hooks: Any) -> tuple[Any, Any]:
    """Return the `commit_properties` and `post_commithook_properties` of a call of `delete`."""
    order = ("post_commithook_properties", "commit_properties")
    return deprecate_positional_commit_args("delete", positional, properties, hooks, order)


def filesystem_at(uri: str, storage_options: dict[str, str]) -> fs.FileSystem:
    """Return deltalake's own object store, rooted at `uri`."""
    return fs.PyFileSystem(DeltaStorageHandler(uri, storage_options))
