"""`write_deltalake` gives the table that deltalake's gives, in aligned files."""

import deltalake
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake.exceptions import DeltaError

import lakehouse_offload as lo
from tests.lakes import DeltaLake, in_order, is_aligned, numbered, of_every_type

FIRST, SECOND = numbered(0, 9), numbered(9, 12, parts=1)
FEED = {"delta.enableChangeDataFeed": "true"}
LOOSE = pa.table(
    {
        "id": pa.array([1], pa.uint32()),
        "at": pa.array([1_000_001], pa.timestamp("ns", "Europe/Paris")),
        "name": pa.array(["a"]).dictionary_encode(),
        "view": pa.array(["b"], pa.string_view()),
    }
)

# Each case is a series of writes, and how many of them need a second commit.
CASES = {
    "create": ([(FIRST, {"name": "n", "description": "d"})], 0),
    "every type": ([(of_every_type(), {}), (of_every_type(), {"mode": "append"})], 0),
    "converted types": ([(LOOSE, {}), (LOOSE, {"mode": "append"})], 0),
    "batches": ([(FIRST.to_batches(2), {}), (SECOND.to_batches()[0], {"mode": "append"})], 0),
    "no rows": ([(FIRST.slice(0, 0), {}), (FIRST, {"mode": "append"})], 0),
    "append": ([(FIRST, {"partition_by": "part"}), (SECOND, {"mode": "append"})], 0),
    "other order": ([(FIRST, {}), (SECOND.select([2, 0, 1]), {"mode": "append"})], 0),
    "overwrite": ([(FIRST, {"partition_by": ["part"]}), (SECOND, {"mode": "overwrite"})], 0),
    "ignore": ([(FIRST, {"mode": "ignore"}), (SECOND, {"mode": "ignore"})], 0),
    "feed append": ([(FIRST, {"configuration": FEED}), (SECOND, {"mode": "append"})], 0),
    "feed overwrite": ([(FIRST, {"configuration": FEED}), (SECOND, {"mode": "overwrite"})], 1),
    "predicate": ([(FIRST, {}), (SECOND, {"mode": "overwrite", "predicate": "part = 'p0'"})], 1),
    "cast": ([(FIRST, {}), (SECOND.set_column(0, "id", [["1", "2", "3"]]), {"mode": "append"})], 1),
    "merge": ([(FIRST, {}), (LOOSE, {"mode": "append", "schema_mode": "merge"})], 1),
    "new schema": ([(FIRST, {}), (LOOSE, {"mode": "overwrite", "schema_mode": "overwrite"})], 1),
    "mapped": (
        [
            (FIRST, {"configuration": {"delta.columnMapping.mode": "id"}, "partition_by": "part"}),
            (SECOND, {"mode": "append"}),
        ],
        1,
    ),
    **{
        f"by {name}": ([(of_every_type().select(["id", name]), {"partition_by": name})], 0)
        for name in ["flag", "single", "wide", "day", "local", "instant", "text"]
    },
}


@pytest.mark.parametrize(("writes", "restripes"), CASES.values(), ids=CASES)
def test_the_table_is_that_of_deltalake(delta, tmp_path, writes, restripes):
    plain = DeltaLake(tmp_path / "plain")
    for rows, options in writes:
        lo.write_deltalake(delta.location, rows, **options)
        deltalake.write_deltalake(plain.location, rows, **options)
    assert delta.rows().schema.types == plain.rows().schema.types
    assert in_order(delta.rows()) == in_order(delta.offloaded_rows()) == in_order(plain.rows())
    for name in ("name", "description", "partition_columns", "configuration"):
        assert getattr(delta.open().metadata(), name) == getattr(plain.open().metadata(), name)
    assert delta.open().protocol() == plain.open().protocol()
    assert delta.version() == plain.version() + restripes
    assert all(map(is_aligned, delta.files()))


def test_the_handle_moves_and_the_options_are_honoured(delta):
    table = delta.create(FIRST)
    lo.write_deltalake(
        table,
        SECOND,
        mode="overwrite",
        writer_properties=deltalake.WriterProperties(compression="GZIP", max_row_group_size=2),
        commit_properties=deltalake.CommitProperties(
            {"note": "x"}, app_transactions=[deltalake.Transaction("app", 4)]
        ),
    )
    assert (table.version(), table.transaction_version("app")) == (1, 4)
    assert next(iter(table.history(1)))["note"] == "x"
    footer = pq.read_metadata(delta.files()[0])
    assert (footer.num_row_groups, footer.row_group(0).column(0).compression) == (2, "GZIP")


def test_a_fallback_restripes_only_what_it_added(delta):
    delta.create(FIRST).alter.add_constraint({"low": "id < 100"})
    (old,) = delta.files()
    lo.write_deltalake(delta.location, SECOND, mode="append")
    assert [file for file in delta.files() if not is_aligned(file)] == [old]
    assert delta.ids() == list(range(12))


def with_id(rows, **details):
    return rows.cast(rows.schema.set(0, pa.field("id", pa.int64(), **details)))


INVARIANT = {"delta.invariants": '{"expression": {"expression": "id < 9"}}'}
GENERATED = {"delta.generationExpression": "length(part)"}


@pytest.mark.parametrize(
    ("first", "prepare", "rows", "options"),
    [
        (FIRST, lambda t: t.alter.add_constraint({"low": "id < 9"}), SECOND, {"mode": "append"}),
        (with_id(FIRST, metadata=INVARIANT), None, SECOND, {"mode": "append"}),
        (with_id(numbered(2, 3), metadata=GENERATED), None, SECOND, {"mode": "append"}),
        (
            with_id(FIRST, nullable=False),
            None,
            SECOND.set_column(0, "id", [[1, None, 3]]),
            {"mode": "append"},
        ),
        (
            FIRST,
            lambda t: t.alter.set_table_properties({"delta.appendOnly": "true"}),
            SECOND,
            {"mode": "overwrite"},
        ),
        (FIRST, None, SECOND, {}),
        (FIRST, None, LOOSE, {"mode": "append"}),
        (FIRST, None, SECOND, {"mode": "append", "partition_by": "part"}),
        (FIRST, None, "text", {"mode": "append"}),
    ],
    ids=[
        "constraint",
        "invariant",
        "generated",
        "null",
        "append-only",
        "exists",
        "schema",
        "partitions",
        "data",
    ],
)
def test_no_rule_of_the_table_is_bypassed(delta, first, prepare, rows, options):
    table = delta.create(first)
    if prepare:
        prepare(table)
    version = delta.version()
    with pytest.raises(lo.OffloadError) as raised:
        lo.write_deltalake(delta.location, rows, **options)
    assert isinstance(raised.value, DeltaError)
    assert delta.version() == version


def test_the_change_feed_is_that_of_deltalake(delta, tmp_path):
    feeds = []
    for write, lake in [
        (lo.write_deltalake, delta),
        (deltalake.write_deltalake, DeltaLake(tmp_path / "plain")),
    ]:
        write(lake.location, FIRST, configuration=FEED)
        write(lake.location, SECOND, mode="append")
        write(lake.location, SECOND, mode="overwrite", predicate="part = 'p0'")
        feed = pa.table(lake.open().load_cdf(starting_version=0).read_all())
        feeds.append(in_order(feed.select(["id", "_change_type"])))
    assert feeds[0] == feeds[1]


def test_a_new_table_on_ceph_is_offloaded_at_once(tmp_path, ceph_location, cluster):
    lake = DeltaLake(tmp_path, ceph_location, cluster)
    rows = of_every_type().select(["id", "text"])
    lo.write_deltalake(lake.location, rows, partition_by="text", storage_options=lake.options)
    with lo.profile() as profile:
        assert in_order(lake.offloaded_rows(**{"offload.mode": "always"})) == in_order(rows)
    assert (profile.row_groups_offloaded, lake.version()) == (3, 0)
    assert in_order(lake.rows()) == in_order(rows)


@pytest.mark.parametrize("name", ["a#b", "a?b"])
@pytest.mark.parametrize("scheme", ["", "file://"])
def test_files_go_where_deltalake_puts_the_log(scheme, name, tmp_path):
    uri = f"{scheme}{tmp_path}/{name}"
    lo.write_deltalake(uri, FIRST)
    lo.write_deltalake(uri, SECOND, mode="append")
    for table in (deltalake.DeltaTable(uri), lo.DeltaTable(uri)):
        assert pa.table(table.scan()).num_rows == 12


@pytest.mark.parametrize("day", [2**31 - 1, 3_000_000, -800_000])
def test_a_partition_value_that_the_log_cannot_spell(day, tmp_path):
    def rows(number):
        return pa.table({"id": [1], "day": pa.array([number], pa.date32())})

    lo.write_deltalake(tmp_path, rows(0), partition_by=["day"])
    with pytest.raises(lo.InvalidInputError, match="years 1 to 9999"):
        lo.write_deltalake(tmp_path, rows(day), mode="append")
    assert pa.table(deltalake.DeltaTable(tmp_path).scan()) == rows(0)
