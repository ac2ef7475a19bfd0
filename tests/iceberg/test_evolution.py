"""Changes of the schema at any depth, with no rewrite."""

from decimal import Decimal

import pyarrow as pa
import pytest
from pyiceberg import types as t
from pyiceberg.schema import Schema
from pyiceberg.table.name_mapping import create_mapping_from_schema

from tests.iceberg.answers import schema_of
from tests.iceberg.builder import TableBuilder
from tests.iceberg.samples import DAY

A, B = t.NestedField(10, "a", t.IntegerType()), t.NestedField(11, "b", t.StringType())
NEW = t.NestedField(12, "c", t.LongType())

# The type around a struct, and the value around its value.
PLACES = {
    "struct": (lambda s: s, lambda v: v),
    "struct-in-struct": (lambda s: t.StructType(t.NestedField(3, "in", s)), lambda v: {"in": v}),
    "list": (lambda s: t.ListType(3, s, element_required=False), lambda v: [v, None]),
    "list-in-map": (
        lambda s: t.MapType(3, t.StringType(), 4, t.ListType(5, s, element_required=False), False),
        lambda v: [("k", [v]), ("none", None)],
    ),
}
CHANGES = {
    "add": ([A, B, NEW], {"a": 1, "b": "x", "c": None}),
    "add-default": ([t.NestedField(12, "c", t.LongType(), initial_default=7), A], {"c": 7, "a": 1}),
    "drop": ([B], {"b": "x"}),
    "replace-all": ([NEW], {"c": None}),
    "swap-names": (
        [t.NestedField(10, "b", t.IntegerType()), t.NestedField(11, "a", t.StringType())],
        {"b": 1, "a": "x"},
    ),
    "reorder": ([B, A], {"b": "x", "a": 1}),
    "drop-and-add": ([t.NestedField(12, "a", t.IntegerType()), B], {"a": None, "b": "x"}),
    "promote": ([t.NestedField(10, "a", t.LongType()), B], {"a": 1, "b": "x"}),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_at_depth(offload, tmp_path, place, change):
    (wrap_type, wrap), (fields, expected) = PLACES[place], CHANGES[change]
    built = TableBuilder(tmp_path, schema_of(x=wrap_type(t.StructType(A, B))))
    built.append([{"x": wrap({"a": 1, "b": "x"})}, {"x": wrap(None)}, {"x": None}])
    built.evolve(schema_of(x=wrap_type(t.StructType(*fields))))
    table = offload(built.table())
    rows = table.scan().to_arrow_batch_reader().read_all()
    assert rows["x"].to_pylist() == [wrap(expected), wrap(None), None]
    assert rows["x"].type == built.live()["x"].type

    if prefix := {"struct": "x", "struct-in-struct": "x.in"}.get(place):
        for name, value in expected.items():
            assert table.scan(f"{prefix}.{name} is null").count() == 2 + (value is None)
            assert value is None or table.scan(f"{prefix}.{name} = {value!r}").count() == 1


@pytest.mark.parametrize(
    ("before", "after", "old", "new", "matching_old"),
    [
        (t.IntegerType(), t.LongType(), -5, 2**40, "x < 0"),
        (t.FloatType(), t.DoubleType(), 0.1, 0.1, "x > 0.1"),
        (t.DecimalType(5, 2), t.DecimalType(30, 2), Decimal("-1.50"), Decimal("9.00"), "x < 0"),
        (t.DateType(), t.TimestampType(), -3, 5, "x = '1969-12-29T00:00:00'"),
        (t.DateType(), t.TimestampNanoType(), 3, None, f"x = {3000 * DAY}"),
    ],
    ids=str,
)
def test_a_promotion_keeps_old_statistics_right(
    offload, tmp_path, before, after, old, new, matching_old
):
    built = TableBuilder(tmp_path, schema_of(id=t.LongType(), x=before), version=3)
    built.append([{"id": 0, "x": old}])
    built.evolve(schema_of(id=t.LongType(), x=after))
    built.append([{"id": 1, "x": new}])
    rows = offload(built.table()).scan(matching_old).to_arrow()
    assert rows["id"].to_pylist() == [0]
    assert rows["x"].type == built.live()["x"].type


@pytest.mark.parametrize("mapped", [True, False])
def test_files_without_field_ids_follow_renames(offload, tmp_path, mapped):
    before = schema_of(id=t.LongType(), s=t.StructType(A, B))
    mapping = {"schema.name-mapping.default": create_mapping_from_schema(before).model_dump_json()}
    built = TableBuilder(tmp_path, before, properties=mapping if mapped else {})
    built.append([{"id": 1, "s": {"a": 2, "b": "x"}}], field_ids=False)
    inner = t.StructType(t.NestedField(10, "z", t.LongType()), t.NestedField(12, "b", B.field_type))
    built.evolve(schema_of(key=t.LongType(), nested=inner))
    rows = offload(built.table()).scan("nested.z = 2").to_arrow()
    assert rows.to_pylist() == [{"key": 1, "nested": {"z": 2, "b": None}}]


def test_a_mapping_and_statistics_made_before_the_final_ids(offload, tmp_path):
    def numbered(inner_id, last_id):
        inner = t.StructType(t.NestedField(inner_id, "a", t.LongType()))
        return Schema(t.NestedField(1, "s", inner), t.NestedField(last_id, "b", t.LongType()))

    mapping = create_mapping_from_schema(numbered(2, 3)).model_dump_json()
    built = TableBuilder(
        tmp_path, numbered(2, 3), properties={"schema.name-mapping.default": mapping}
    )
    built.append([{"s": {"a": 1}, "b": 2}], field_ids=False)
    built.schemas.clear()
    built.evolve(numbered(3, 2))
    rows = offload(built.table()).scan("b = 2").to_arrow()
    assert rows.to_pylist() == [{"s": {"a": 1}, "b": 2}]


def test_a_column_of_unknown_type_is_null(offload, tmp_path):
    built = TableBuilder(tmp_path, schema_of(id=t.LongType()), version=3)
    built.append([{"id": 1}])
    built.evolve(schema_of(id=t.LongType(), u=t.UnknownType()))
    assert offload(built.table()).scan("u is null").to_arrow().to_pylist() == [{"id": 1, "u": None}]


def test_a_required_field_of_an_optional_struct_is_never_null_to_pyiceberg(offload, tmp_path):
    required = t.StructType(t.NestedField(2, "a", t.LongType(), required=True))
    built = TableBuilder(tmp_path, Schema(t.NestedField(1, "s", required)))
    built.append([{"s": {"a": 1}}, {"s": None}])
    table = offload(built.table())
    assert table.scan("s.a is not null").to_arrow()["s"].to_pylist() == [{"a": 1}, None]
    assert table.scan("s.a != 2").to_arrow()["s"].to_pylist() == [{"a": 1}]


def test_names_that_the_writer_sanitises(offload, create):
    table = offload(create(**{"a b": [1, 2], "größe.cm": [3, 4], "1": ["x", "y"]}))
    rows = table.scan('"a b" = 2 and "größe.cm" = 4', ("1", "größe.cm")).to_arrow()
    assert rows == pa.table({"größe.cm": [4], "1": ["y"]})
