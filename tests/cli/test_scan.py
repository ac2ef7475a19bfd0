"""The `scan`, `explain`, `copy` and `demo` commands."""

import json
import os
import re
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import lakehouse_offload as lo
from lakehouse_offload.cli.main import cli
from tests.lakes import LAKES, IcebergLake, numbered, of_every_type


@pytest.fixture(params=LAKES)
def lake(request, tmp_path):
    lake = LAKES[request.param](tmp_path)
    lake.create(numbered(0, 30))
    return lake


def run(lake, command, *arguments, name=None):
    properties = [f"-P{key}={value}" for key, value in lake.properties.items()]
    return CliRunner().invoke(
        cli, ["--catalog", "test", command, name or lake.name, *properties, *arguments]
    )


def run_program(*arguments, **options):
    command = [sys.executable, "-m", "lakehouse_offload", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


@pytest.mark.parametrize(
    ("arguments", "output"),
    [
        (["--where", "id >= 28", "--select", "part, id"], "part,id\np1,28\np2,29\n"),
        (["-s", "id", "--limit", "1", "--format", "json"], '{"id": 0}\n'),
        (["--where", "part = 'p1'", "--count"], "10\n"),
    ],
)
def test_scan(lake, arguments, output):
    assert run(lake, "scan", *arguments).stdout == output


def test_scan_of_an_earlier_snapshot(lake):
    first = lake.table.current_snapshot().snapshot_id if isinstance(lake, IcebergLake) else 0
    lake.append(numbered(30, 35))
    assert run(lake, "scan", "--count", "--at", str(first)).stdout == "30\n"
    assert run(lake, "scan", "--count").stdout == "35\n"


def test_every_type_prints_as_json(tmp_path):
    pq.write_table(of_every_type(), tmp_path / "rows.parquet")
    output = CliRunner().invoke(cli, ["scan", str(tmp_path), "--format", "json"]).stdout
    low, _, nulls = map(json.loads, output.splitlines())
    assert (low["cents"], low["day"], low["bytes"]) == ("-1.50", "1900-01-02", "0061")
    assert set(nulls.values()) == {2, None}


def test_values_and_names_stay_text_in_a_table(tmp_path):
    pq.write_table(pa.table({"[bold]a": ["\x1b[2J[/red]\n"]}), tmp_path / "rows.parquet")
    output = CliRunner().invoke(cli, ["scan", str(tmp_path), "-f", "table"], color=True).stdout
    assert "[bold]a" in output
    assert r"\x1b[2J[/red]\n" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--where", "idd > 1"], "idd"),
        (["--where", "id >"], "filter"),
        (["--select", "txet"], "did you mean 'text'"),
        (["-P", "offload.mod=auto"], "did you mean 'offload.mode'"),
        (["--at", "77"], "77"),
        (["--mode", "always"], "not on Ceph"),
    ],
)
def test_bad_input_gives_one_message(lake, arguments, message):
    result = run(lake, "scan", *arguments)
    assert result.exit_code == 1
    assert message in result.stderr
    assert result.stderr.count("Error") == 1


def test_an_unknown_table_is_named(lake):
    result = run(lake, "scan", name=lake.name + "x")
    assert result.exit_code == 1
    assert lake.name + "x" in result.stderr


def test_a_broken_configuration_file_gives_no_traceback(tmp_path):
    (tmp_path / ".pyiceberg.yaml").write_text("catalog:\n  a: [\n")
    result = run_program("scan", "db.t", cwd=tmp_path)
    assert result.returncode == 1
    assert ".pyiceberg.yaml" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("kind", LAKES)
def test_explain_before_and_after_restripe(kind, tmp_path, ceph_location, cluster):
    lake = LAKES[kind](tmp_path, ceph_location, cluster)
    lake.create(numbered(0, 30_000), ["part"])
    query = ["--where", "part = 'p1' and text = 'row 007'"]
    before = run(lake, "explain", *query).stdout
    assert "2 pruned, 1 scanned" in before
    assert f"lakehouse-offload restripe {lake.name}" in before

    lo.restripe(lake.offloaded())
    after = run(lake, "explain", "--analyze", *query).stdout
    assert "1 offloaded, 0 read locally" in after
    assert re.search(r"Rows: +10\n", after)


def test_copy(tmp_path, cluster):
    lake = IcebergLake(tmp_path, cluster=cluster)
    lake.create(numbered(0, 30))
    assert "copied 1 file" in run(lake, "copy", name="db").stdout
    assert run(lake, "scan", "--mode", "always", "-w", "id = 7", "-s", "id").stdout == "id\n7\n"


def test_demo_offloads_on_a_real_cluster(ceph_installed):
    result = run_program("demo", "--rows", 400_000)
    assert result.returncode == 0, result.stderr
    assert "real Ceph cluster" in result.stdout
    assert len(re.findall("The rows agree", result.stdout)) == 3
    assert len(re.findall(r"Row groups: [1-9]\d* offloaded, 0 read locally", result.stdout)) == 3
    assert "warm server" in result.stdout


def test_demo_runs_embedded_without_ceph():
    result = run_program("demo", "--rows", 10_000, env={"PATH": ""})
    assert "Running embedded" in result.stdout
    assert "Ceph is not installed" in result.stdout
    assert "The rows agree" in result.stdout


@pytest.mark.parametrize("scheme", ["", "file://", "s3://"])
def test_an_iceberg_folder_is_not_read_as_plain_files(scheme, tmp_path, s3_prefix, cluster):
    warehouse = s3_prefix if scheme == "s3://" else f"{scheme}{tmp_path}/warehouse"
    lake = IcebergLake(tmp_path, f"{warehouse}/t", cluster)
    lake.create(numbered(0, 3))
    lake.delete("id >= 0")
    for name in (lake.location, warehouse):
        result = run(lake, "scan", "--limit", "1", name=name)
        assert (result.exit_code, result.stdout) == (1, "")
        assert "/t is an Iceberg table's folder" in result.stderr


def test_a_folder_without_files_is_an_error(tmp_path):
    result = CliRunner().invoke(cli, ["scan", str(tmp_path)])
    assert "no table or Parquet file" in result.stderr


def test_an_error_of_deltalake_shows_no_colour_codes(tmp_path):
    (tmp_path / "_delta_log").touch()
    with pytest.raises(lo.OffloadError, match="Not a directory") as raised:
        lo.DeltaTable(tmp_path)
    assert "[31m" in str(raised.value.__cause__)
    assert "[31m" not in str(raised.value)


def test_rows_are_utf8_in_any_locale(tmp_path):
    pq.write_table(pa.table({"text": ["é€"]}), tmp_path / "rows.parquet")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result = run_program("scan", tmp_path, env=os.environ | ascii_only, encoding="utf-8")
    assert result.stdout == "text\né€\n"


def test_scan_of_a_tag_that_is_a_number(tmp_path):
    lake = IcebergLake(tmp_path)
    table = lake.create(numbered(0, 3))
    table.manage_snapshots().create_tag(table.current_snapshot().snapshot_id, "2026").commit()
    lake.append(numbered(3, 5))
    assert run(lake, "scan", "--count", "--at", "2026").stdout == "3\n"


def test_a_name_with_a_dot_keeps_its_place_in_the_selection(tmp_path):
    pq.write_table(pa.table({"id": [1], "a.b": [2]}), tmp_path / "rows.parquet")
    assert (
        CliRunner().invoke(cli, ["scan", str(tmp_path), "-s", "a.b,id"]).stdout == "a.b,id\n2,1\n"
    )
