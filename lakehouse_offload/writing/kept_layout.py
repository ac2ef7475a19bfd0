"""The table property that keeps sort keys and Bloom filter columns for every later write."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from lakehouse_offload.errors import InvalidInputError
from lakehouse_offload.model.columns import Column, Path
from lakehouse_offload.writing.sort import SortKey

PROPERTY = "lakehouse-offload.sort-and-bloom"
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class KeptLayout:
    sort_keys: tuple[SortKey, ...] = ()
    bloom_paths: frozenset[Path] = frozenset()

    @classmethod
    def of(cls, properties: Mapping[str, str], columns: Sequence[Column]) -> "KeptLayout":
        """A column is followed through renames, and passed over once it is dropped."""
        if not (text := properties.get(PROPERTY)):
            return cls()
        paths = sortable_paths(columns)
        try:
            fields = json.loads(text)
            if fields["format-version"] != _FORMAT_VERSION:
                return cls()  # Rows are right in any order.
            keys = [(paths.get(_hashable(key["column"])), key) for key in fields["sort"]]
            blooms = [paths.get(_hashable(column)) for column in fields["bloom"]]
            sort_keys = tuple(SortKey(path, bool(key["descending"])) for path, key in keys if path)
        except (ValueError, KeyError, TypeError) as error:
            raise InvalidInputError(
                f"table property {PROPERTY} is damaged; remove it, or set it to an empty text"
            ) from error
        return cls(sort_keys, frozenset(filter(None, blooms)))

    def to_text(self, columns: Sequence[Column]) -> str:
        identities = dict(_identities(columns))
        keys = [{"column": identities[k.path], "descending": k.descending} for k in self.sort_keys]
        blooms = [identities[path] for path in sorted(self.bloom_paths)]
        return json.dumps({"format-version": _FORMAT_VERSION, "sort": keys, "bloom": blooms})


def sortable_paths(columns: Sequence[Column]) -> dict[object, Path]:
    """Return the path of each column and struct field, by its field id if it has one."""
    return {identity: path for path, identity in _identities(columns)}


def _identities(
    columns: Iterable[Column], path: Path = (), stored: Path = ()
) -> Iterator[tuple[Path, object]]:
    for column in columns:
        own, own_stored = (*path, column.name), (*stored, (*column.stored_names, column.name)[0])
        if isinstance(column.type, pa.StructType):
            yield from _identities(column.children, own, own_stored)
        elif not column.children:
            yield own, own_stored if column.field_id is None else column.field_id


def _hashable(identity: Any) -> object:
    return tuple(identity) if isinstance(identity, list) else identity
