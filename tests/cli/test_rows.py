"""The `rows` commands, and what `status` and `gc` say of row objects."""

import json
import shutil

import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from lakehouse_offload.cli.main import cli
from tests.lakes import LAKES, IcebergLake, of_every_type


@pytest.fixture(params=LAKES)
def lake(request, tmp_path, cluster):
    lake = LAKES[request.param](tmp_path, cluster=cluster)
    lake.create(of_every_type())
    assert "keyed by id" in run(lake, "rows enable", "--key", "id", "--objects", "2")
    return lake


def run(lake, command, *arguments, code=0, name=None):
    properties = [f"-P{key}={value}" for key, value in lake.properties.items()]
    line = [*command.split(), name or lake.name, "--catalog", "test", *properties, *arguments]
    result = CliRunner().invoke(cli, line)
    assert result.exit_code == code, result.output
    return result.output


def get(lake, number):
    return json.loads(run(lake, "rows get", f"id={number}", "--json"))


def test_a_row_from_insert_to_flush(lake):
    original = get(lake, 1)
    printed = {n: v if isinstance(v, str) else json.dumps(v) for n, v in original.items()}
    run(lake, "rows set", "--insert", *(f"{n}={v}" for n, v in {**printed, "id": 7}.items()))
    assert get(lake, 7) == {**original, "id": 7}
    changes = ["small = 5", "flag=No", "text=a=b ", 'tags={"k": 1}', "day=NULL"]
    run(lake, "rows set", "id=1", *changes, "--null", "bytes")
    changed = {"small": 5, "flag": False, "text": "a=b ", "tags": [["k", 1]]}
    assert get(lake, 1) == {**original, **changed, "day": None, "bytes": None}
    run(lake, "rows delete", "id=0")
    assert "has no row with id=0" in run(lake, "rows get", "id=0", code=1)
    assert sorted(run(lake, "scan", "--select", "id").split()) == ["1", "2", "7", "id"]
    assert "3 pending rows in 2 row objects" in run(lake, "status")
    assert "flushed 2 rows and 1 delete, rewriting 1 file" in run(lake, "rows flush")
    assert "nothing was pending; rows are disabled" in run(lake, "rows disable")
    assert lake.ids() == [1, 2, 7]
    assert json.loads(run(lake, "rows enable", "-k", "id", "--json"))[0]["key"] == ["id"]
    assert json.loads(run(lake, "rows disable", "--json"))[0]["rows_written"] == 0


def test_bad_arguments_then_a_dropped_table(lake, tmp_path):
    for arguments, message in [
        (["id=1", "small"], "is not COLUMN=VALUE"),
        (["id=1", "small=1,5"], "write it as a number"),
        (["id=1", "small=1.5"], "'small' is int32"),
        (["id=1", "double=1e400"], "'double' is double"),
        (["id=1", "day=01/02/2024"], "ISO form"),
        (["id=1", "instant=2024-01-01 10:00"], "ISO form"),
        (["id=1", "point={x: 1}"], "as JSON"),
        (["id=1", "smal=1"], "did you mean 'small'"),
        (["small=1"], "a key is a dict of just the columns ['id']"),
        (["id=9", "small=1"], "--insert adds it"),
    ]:
        assert message in run(lake, "rows set", *arguments, code=1)
    run(lake, "rows delete", "id=2")
    assert "no rows set aside" in run(lake, "rows discard", code=1)
    assert "no pending rows that are in doubt" in run(lake, "rows resolve", "--keep", code=1)
    if isinstance(lake, IcebergLake):
        lake.catalog.drop_table(lake.name)
        assert "1 leftover" in run(lake, "gc", "--grace", "0", name="db")
    else:
        shutil.rmtree(lake.location)
    assert "kept 1 leftover" in run(lake, "gc", "--grace", "0", "--delete")
    exported = json.loads(run(lake, "rows export", "-f", "json"))
    assert (exported["id"], exported["_deleted"]) == (2, True)
    run(lake, "rows export", "-o", f"{tmp_path}/out")
    assert "File exists" in run(lake, "rows export", "-o", f"{tmp_path}/out", code=1)
    assert pq.read_table(tmp_path / "out")["id"].to_pylist() == [2]
    assert json.loads(run(lake, "rows discard", "--json")) == [{"table": lake.name, "rows": 1}]
    run(lake, "gc", "--grace", "0", code=1)
