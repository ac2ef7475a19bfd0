"""Finds the columns of the schema being read among the fields of one file's schema."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from lakehouse_offload.errors import UnreadableError
from lakehouse_offload.model.columns import FIELD_ID_KEY, Column, Path, child_fields, is_list
from lakehouse_offload.model.values import is_bytes, storage_type


class Origin(NamedTuple):
    """Where one field's values come from: `Source` in scan.fbs."""

    kind: str
    stored_name: str = ""
    leaves: Sequence[int] = ()
    constant: int = 0
    children: Sequence["Origin"] = ()


@dataclass(frozen=True)
class StoredField:
    """A field of a file, with its place among its siblings and the number of its first leaf."""

    field: pa.Field
    position: int
    first_leaf: int

    def children(self) -> "Siblings":
        return Siblings(child_fields(self.field.type), self.first_leaf)

    def leaves_for_shape(self) -> list[int]:
        """Return the fewest leaves whose levels tell where this field is null."""
        children = self.children().fields
        if not children:
            return [self.first_leaf]
        needed = children if isinstance(self.field.type, pa.MapType) else children[:1]
        return [leaf for child in needed for leaf in child.leaves_for_shape()]


class Siblings:
    """The fields of a file's schema or of one of its nested types."""

    def __init__(self, fields: Sequence[pa.Field], first_leaf: int = 0) -> None:
        self.fields: list[StoredField] = []
        self._by_id: dict[int, StoredField] = {}
        self._by_name: dict[str, StoredField] = {}
        for position, field in enumerate(fields):
            stored = StoredField(field, position, first_leaf)
            self.fields.append(stored)
            self._by_name.setdefault(field.name, stored)
            if (field_id := _id_of(field)) is not None:
                self._by_id[field_id] = stored
            first_leaf += _leaf_count(field.type)

    def find(self, column: Column) -> StoredField | None:
        if column.field_id in self._by_id:
            return self._by_id[column.field_id]
        for name in column.stored_names:
            stored = self._by_name.get(name)
            # A field with another id is another column, whatever its name.
            if stored and (column.field_id is None or _id_of(stored.field) is None):
                return stored
        return None


class Resolver:
    """Resolves columns one by one, collecting the constants and leaves that they come to."""

    def __init__(self, location: str, schema: pa.Schema, partition_paths: Collection[Path]) -> None:
        self._location = location
        self._fields = Siblings(list(schema))
        self._partition_paths = partition_paths
        self.constants: list[tuple[Path, Column]] = []
        self.leaves: dict[Path, int] = {}
        """The file's leaf for each primitive column outside lists and maps."""
        self.unconverted_leaves: dict[Path, int] = {}
        """Those whose stored values are the values read, so that the file's indexes apply."""

    def resolve(self, column: Column) -> tuple[int | None, Origin]:
        """Return the position of a column's top-level field in the file, and its origin."""
        stored = self._fields.find(column)
        origin = self._origin(column, stored, (column.name,), stored.first_leaf if stored else 0)
        return (stored.position if stored and origin.kind != "Constant" else None), origin

    def _origin(self, column: Column, stored: StoredField | None, path: Path, base: int) -> Origin:
        target = storage_type(column.type)
        only_nulls = pa.types.is_null(target)
        if stored is None or only_nulls or path in self._partition_paths:
            lacks_value = column.default is None and path not in self._partition_paths
            if lacks_value and not only_nulls and not column.field.nullable:
                raise UnreadableError(
                    f"{self._location} lacks the required column {'.'.join(path)!r}"
                )
            self.constants.append((path, column))
            return Origin("Constant", constant=len(self.constants) - 1)
        name, found = stored.field.name, stored.field.type
        if not _can_read_as(found, target):
            raise UnreadableError(
                f"{self._location} holds {'.'.join(path)!r} as {found}, "
                f"which cannot be read as {target}"
            )
        if not pa.types.is_nested(found):
            self.leaves[path] = stored.first_leaf
            if found == target or any(
                is_(found) and is_(target) for is_ in (is_bytes, pa.types.is_signed_integer)
            ):
                self.unconverted_leaves[path] = stored.first_leaf
            return Origin("Leaf", name, [stored.first_leaf - base])
        siblings = stored.children()
        is_struct = isinstance(target, pa.StructType)
        matches = (
            [siblings.find(child) for child in column.children] if is_struct else siblings.fields
        )
        children = [
            self._origin(child, match, (*path, child.name), base)
            for child, match in zip(column.children, matches, strict=True)
        ]
        # A map cannot be decoded without both of its sides, nor anything without some leaf.
        constant = [child.kind == "Constant" for child in children]
        needs_shape = all(constant) if is_struct else any(constant)
        leaves = [leaf - base for leaf in stored.leaves_for_shape()] if needs_shape else []
        kind = "Struct" if is_struct else "List" if is_list(target) else "Map"
        return Origin(kind, name, leaves, children=children)


def _id_of(field: pa.Field) -> int | None:
    text = (field.metadata or {}).get(FIELD_ID_KEY)
    return None if text is None or int(text) < 0 else int(text)


def _leaf_count(kind: pa.DataType) -> int:
    return sum(_leaf_count(child.type) for child in child_fields(kind)) if kind.num_fields else 1


def _can_read_as(stored: pa.DataType, target: pa.DataType) -> bool:
    types = pa.types
    if types.is_null(stored) or stored == target:
        return True
    if types.is_integer(stored):
        numeric = (types.is_integer, types.is_floating, types.is_decimal, types.is_temporal)
        return any(test(target) for test in numeric)
    if types.is_date(stored):
        return bool(types.is_date(target) or types.is_timestamp(target))
    families = (
        is_bytes,
        is_list,
        types.is_struct,
        types.is_map,
        types.is_floating,
        types.is_decimal,
        types.is_timestamp,
        types.is_time,
    )
    return any(family(stored) and family(target) for family in families)
