"""Each configuration in catalogs/ leads to tables that the OSDs scan, from Python and the CLI."""

import os
import runpy
import socket
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import deltalake
import pyarrow.compute as pc
import pytest
from click.testing import CliRunner
from moto.server import ThreadedMotoServer

import lakehouse_offload as lo
from lakehouse_offload.cli.main import cli
from lakehouse_offload.devcluster.setup import listens
from tests.lakes import numbered
from tests.sides import assert_same_rows

CATALOGS = Path(__file__).parents[1] / "catalogs"
configure = runpy.run_path(str(CATALOGS / "configure.py"))["main"]


@pytest.fixture
def storage(ceph_location):
    return "s3" if ceph_location.startswith("s3:") else "cephfs"


@pytest.fixture
def use_configuration(cluster, storage, tmp_path, monkeypatch):
    def use(kind, **values):
        arguments = [str(CATALOGS / kind / f"{storage}.yaml"), str(cluster.directory)]
        result = CliRunner().invoke(configure, arguments + [f"{k}={v}" for k, v in values.items()])
        assert result.exit_code == 0, result.output
        (tmp_path / ".pyiceberg.yaml").write_text(result.stdout)
        monkeypatch.setenv("PYICEBERG_HOME", str(tmp_path))

    return use


@pytest.fixture
def warehouse(storage, ceph_location):
    return {f"{storage.upper()}_WAREHOUSE": ceph_location}


@pytest.fixture
def glue():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def rest(ceph_location, ceph_properties, storage_options, storage, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    warehouse = ceph_location if storage == "s3" else f"file://{ceph_location}"
    command = [CATALOGS / "rest" / "serve", str(port), tmp_path / "rest.db", warehouse]
    command.append(f"s3.endpoint={ceph_properties['s3.endpoint']}")
    with ExitStack() as stack:
        server = stack.enter_context(subprocess.Popen(command, env=os.environ | storage_options))
        stack.callback(server.kill)
        while not listens("127.0.0.1", port):
            assert server.poll() is None, "the REST server ended"
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}"


def run(*arguments):
    result = CliRunner().invoke(cli, ["--debug", *arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def check_command_line(table):
    run("restripe", table)
    with lo.profile() as profile:
        count = run("scan", table, "--where", "text = 'row 007'", "--count", "--mode", "always")
    assert count == "3\n"
    assert (profile.row_groups_offloaded, profile.row_groups_local) == (1, 0)


def check_iceberg(location):
    rows, catalog = numbered(0, 3000), lo.load_catalog()
    namespace = f"n{location[-12:]}"  # moto keeps its databases for the whole process
    catalog.create_namespace(namespace)
    table = catalog.create_table(f"{namespace}.events", rows.schema)
    assert table.location().removeprefix("file://").startswith(location)
    table.append(rows[:1000])
    table.append(rows[1000:])
    check_command_line(f"{namespace}.events")

    with lo.profile() as profile:
        found = catalog.load_table(f"{namespace}.events").scan("text = 'row 007'").to_arrow()
    assert_same_rows(found, rows.filter(pc.field("text") == "row 007"))
    assert (profile.row_groups_offloaded, profile.row_groups_local) == (1, 0)


def test_sql(use_configuration, warehouse, ceph_location, tmp_path):
    use_configuration("sql", DATABASE_URI=f'sqlite:///{tmp_path}/my "own" é.db', **warehouse)
    check_iceberg(ceph_location)


def test_glue(use_configuration, warehouse, ceph_location, glue):
    use_configuration("glue", GLUE_ENDPOINT=glue, **warehouse)
    check_iceberg(ceph_location)


@pytest.mark.interop
def test_rest(use_configuration, ceph_location, rest):
    use_configuration("rest", REST_URI=rest)
    check_iceberg(ceph_location)


def test_delta(use_configuration, storage, ceph_location, storage_options):
    use_configuration("delta")
    options = storage_options if storage == "s3" else None
    deltalake.write_deltalake(ceph_location, numbered(0, 3000), storage_options=options)
    check_command_line(ceph_location)


def test_no_configuration_goes_untested():
    shipped = {f"{path.parent.name}/{path.stem}" for path in CATALOGS.glob("*/*.yaml")}
    tested = [name.removeprefix("test_") for name in globals() if name.startswith("test_")]
    assert shipped <= {f"{kind}/{storage}" for kind in tested for storage in ("cephfs", "s3")}
