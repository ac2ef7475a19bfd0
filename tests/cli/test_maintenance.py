"""The `restripe`, `status` and `gc` commands."""

import json
import shutil
import signal
import uuid
from pathlib import Path

import pytest
from click.testing import CliRunner

from lakehouse_offload.cli.main import cli
from lakehouse_offload.writing.outputs import store_for_iceberg
from lakehouse_offload.writing.runs import Run
from tests.lakes import LAKES, IcebergLake, is_aligned, numbered


@pytest.fixture(params=LAKES)
def lake(request, tmp_path):
    lake = LAKES[request.param](tmp_path)
    lake.create(numbered(0, 30), ["part"])
    return lake


def run(lake, command, *arguments, name=None):
    properties = [f"-P{key}={value}" for key, value in lake.properties.items()]
    line = [command, name or lake.name, "--catalog", "test", *properties, *arguments]
    return CliRunner().invoke(cli, line)


def test_restripe(lake):
    assert (
        "would rewrite 1 file"
        in run(lake, "restripe", "--dry-run", "--where", "part = 'p0'").stdout
    )
    assert not any(map(is_aligned, lake.files()))
    options = ["--sort-by", "text desc", "--bloom-filter", "id"]
    assert "rewrote 3 files" in run(lake, "restripe", *options).stdout
    assert "nothing to rewrite; 3 already aligned" in run(lake, "restripe", *options).stdout


def test_status(lake):
    (found,) = json.loads(run(lake, "status", "--json").stdout)
    assert (found["table"], found["files"], found["offloadable_share"]) == (lake.name, 3, 0)
    text = run(lake, "status").stdout
    assert "0% (0 of 3 row groups" in text
    assert "lakehouse-offload copy" in text


def test_gc_lists_and_deletes_only_when_told_to(lake, monkeypatch):
    def time_out(*_):
        raise TimeoutError

    files = lake.all_files()
    monkeypatch.setattr(
        "lakehouse_offload.formats.iceberg.write.writer.IcebergWriter.commit", time_out
    )
    monkeypatch.setattr("lakehouse_offload.formats.delta.writer.DeltaWriter.commit", time_out)
    assert run(lake, "restripe").exit_code == 1
    assert "no leftovers; spared 1" in run(lake, "gc", "--delete").stdout
    assert "4 leftovers" in run(lake, "gc", "--grace", "0").stdout
    assert len(lake.all_files() - files) == 4
    assert "removed 4 leftovers" in run(lake, "gc", "--grace", "0 Hours", "--delete").stdout
    assert lake.all_files() == files


def test_sigterm_cleans_up(lake, monkeypatch):
    stem = Run.new_stem

    def terminate_at_the_third_file(self):
        if (made := stem(self)).endswith("-2"):
            signal.raise_signal(signal.SIGTERM)
        return made

    files = lake.all_files()
    monkeypatch.setattr(Run, "new_stem", terminate_at_the_third_file)
    assert run(lake, "restripe").exit_code == 130
    assert lake.all_files() == files


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["restripe", "--sort-by", "nope"], "unknown column 'nope'"),
        (["restripe", "--where", "id >"], "Error: "),
        (["expire", "--older-than", "6M", "--delete"], "minutes or months"),
        (["gc", "--grace", "5"], "a number and a unit"),
        (["gc", "--grace", "2 months"], "a number and a unit"),
    ],
)
def test_bad_input_gives_one_message(lake, arguments, message):
    result = run(lake, *arguments)
    assert result.exit_code in (1, 2)
    assert message in result.stderr
    assert "--debug" not in result.stderr


def test_a_namespace_goes_on_past_a_broken_table(tmp_path):
    lake = IcebergLake(tmp_path)
    lake.create(numbered(0, 3))
    broken = lake.catalog.create_table("db.a", numbered(0, 1).schema, f"{tmp_path}/a")
    Path(broken.metadata_location).unlink()
    result = run(lake, "restripe", name="db")
    assert (result.exit_code, "db.a" in result.stderr) == (1, True)
    assert "db.t: rewrote 1 file" in result.stdout


@pytest.mark.parametrize("kind", LAKES)
@pytest.mark.parametrize("scheme", ["", "file://", "s3://"])
def test_gc_removes_the_copies_of_a_dropped_table(kind, scheme, tmp_path, s3_prefix, cluster):
    location = s3_prefix if scheme == "s3://" else f"{scheme}{tmp_path}/{uuid.uuid4()}"
    lake = LAKES[kind](tmp_path, location, cluster)
    lake.create(numbered(0, 30))
    run(lake, "copy")
    arguments = ["--grace", "0", "--delete"]
    assert "removed" not in run(lake, "gc", *arguments, name=location).stdout

    if scheme == "s3://":
        store = store_for_iceberg(location, cluster.properties)
        for file in list(store.list_files(location)):
            store.delete(file.location)
    else:
        shutil.rmtree(location.removeprefix(scheme))
    assert "removed 1 leftover" in run(lake, "gc", *arguments, name=location).stdout
    assert run(lake, "gc", *arguments, name=location).exit_code == 1


def test_maintain_and_expire(lake):
    assert "nothing to do" in run(lake, "maintain").stdout
    (restriped,) = json.loads(run(lake, "restripe", "--json").stdout)
    assert restriped["files_rewritten"] == 3
    assert "nothing to expire" in run(lake, "expire").stdout
    assert "--delete removes them" in run(lake, "expire", "--older-than", "0").stdout
    result = run(lake, "maintain", "--expire", "0s", "--json", "-v")
    (report,) = json.loads(result.stdout)
    assert sum(file["kind"] == "data" for file in report["expired"]["files"]) == 3
    assert f"INFO {lake.name}: deleted" in result.stderr
    assert json.loads(run(lake, "gc", "--json").stdout)[0]["leftovers"] == []
    assert run(lake, "maintain", "--every", "0").exit_code == 2


def test_maintain_goes_on_until_it_is_stopped(lake, monkeypatch):
    waits = []

    def append_and_then_stop(seconds):
        waits.append(seconds)
        if len(waits) == 2:
            signal.raise_signal(signal.SIGTERM)
        for _ in range(3):
            lake.append(numbered(0, 30))

    monkeypatch.setattr("lakehouse_offload.cli.each_table.sleep", append_and_then_stop)
    result = run(lake, "maintain", "--every", "10m")
    first, second = result.stdout.splitlines()
    assert ("nothing to do" in first, "rewrote 12 files" in second) == (True, True)
    assert (result.exit_code, [500 < seconds <= 600 for seconds in waits]) == (130, [True, True])


def test_tables_and_mistyped_names(tmp_path):
    lake = IcebergLake(tmp_path)
    lake.name = "db.orders"
    lake.create(numbered(0, 1), properties={"gc.enabled": "false"})
    assert json.loads(run(lake, "tables", "--json", name="db").stdout) == [
        {"kind": "namespace", "name": "db"},
        {"kind": "table", "name": "db.orders"},
    ]
    for command, name in [("scan", "db.ordres"), ("scan", "orders"), ("status", "DB.orders.")]:
        result = run(lake, command, name=name)
        assert (result.exit_code, "did you mean db.orders" in result.stderr) == (1, True)
    result = run(lake, "expire", name="db")
    assert (result.exit_code, "db.orders" in result.stderr) == (1, True)


def test_explain_as_json(lake):
    found = json.loads(run(lake, "explain", "-w", "part = 'p0'", "--analyze", "--json").stdout)
    assert (found["rows"], found["files_pruned"], len(found["decisions"])) == (10, 2, 1)


def test_a_literal_is_shown_as_it_was_typed(tmp_path):
    lake = IcebergLake(tmp_path)
    lake.create(numbered(0, 1))
    assert run(lake, "scan", "-w", "text = 9.0").stderr.endswith("with 9.0\n")
