"""Batches are brought into a table's schema without changing a value."""

import pyarrow as pa
import pytest

import lakehouse_offload as lo
from lakehouse_offload.model.columns import columns_by_name
from lakehouse_offload.writing.conform import conformed

GIVEN = pa.struct([("a", pa.string()), ("b", pa.int32())])
WANTED = pa.struct([pa.field("b", pa.int64(), False), ("a", pa.string()), ("c", pa.int8())])
ONE, WIDENED = {"a": "x", "b": 1}, {"b": 1, "a": "x", "c": None}


def conform(array, field):
    batches = conformed([pa.record_batch({"v": array})], columns_by_name([field]))
    table = pa.Table.from_batches(batches)
    table.validate(full=True)
    return table["v"]


@pytest.mark.parametrize(
    ("array", "kind", "expected"),
    [
        (pa.array([ONE, None], GIVEN), WANTED, [WIDENED, None]),
        (
            pa.array([[ONE] * 2, None, [], [ONE, None]], pa.list_(GIVEN)).slice(1),
            pa.list_(WANTED),
            [None, [], [WIDENED, None]],
        ),
        (
            pa.array([[("j", ONE)], None, [("k", ONE)]], pa.map_(pa.string(), GIVEN)).slice(1),
            pa.map_(pa.string(), WANTED),
            [None, [("k", WIDENED)]],
        ),
        (pa.array([[1, 2], None], pa.list_(pa.int8(), 2)), pa.list_(pa.int64()), [[1, 2], None]),
        (pa.array(["a", None]).dictionary_encode(), pa.string(), ["a", None]),
        (pa.array(["a", None], pa.string_view()), pa.string(), ["a", None]),
        (pa.nulls(2), pa.list_(WANTED), [None, None]),
    ],
)
def test_values_survive(array, kind, expected):
    result = conform(array, pa.field("v", kind))
    assert (result.type, result.to_pylist()) == (kind, expected)


@pytest.mark.parametrize(
    ("array", "field", "message"),
    [
        (pa.array([1, None]), pa.field("v", pa.int64(), False), "'v' is required"),
        (pa.array([[{"a": "x"}]], pa.list_(GIVEN)), pa.field("v", pa.list_(WANTED)), "v.item.b"),
        (pa.array([2**63], pa.uint64()), pa.field("v", pa.int64()), "does not fit"),
    ],
)
def test_rows_that_do_not_fit_are_refused(array, field, message):
    with pytest.raises(lo.OffloadError, match=message):
        conform(array, field)
