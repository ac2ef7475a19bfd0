"""Catalogs hand out offloaded tables, under settings that only the caller controls."""

import pyarrow as pa
import pytest
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.exceptions import NoSuchTableError

import lakehouse_offload as lo
from lakehouse_offload.api.iceberg.table import OffloadedTable
from lakehouse_offload.settings import Settings

SCHEMA = pa.schema({"id": pa.int64()})


@pytest.fixture
def configure(tmp_path, monkeypatch):
    monkeypatch.setenv("PYICEBERG_HOME", str(tmp_path))

    def configure(rest=""):
        (tmp_path / ".pyiceberg.yaml").write_text(
            "default-catalog: prod\ncatalog:\n  prod:\n"
            f"    uri: sqlite:///{tmp_path}/catalog.db\n    warehouse: {tmp_path}\n{rest}"
        )

    return configure


def test_every_way_to_a_table_is_offloaded(catalog):
    created = catalog.create_table("db.a", SCHEMA)
    tables = [
        created,
        catalog.create_table_if_not_exists("db.a", SCHEMA),
        catalog.load_table(("db", "a")).refresh(),
        catalog.register_table("db.b", created.metadata_location),
        catalog.rename_table("db.b", "db.c"),
    ]
    assert isinstance(catalog, SqlCatalog)
    assert all(isinstance(table, OffloadedTable) for table in tables)


@pytest.mark.parametrize(
    "rest",
    [
        "    offload.mode: never\n    offload.ceph.user: reader\n",
        "    offload:\n      mode: never\n      ceph:\n        user: reader\n",
        "    Offload:\n      mode: Never\n      ceph.user: reader\n",
        "    offload.mode: never\noffload:\n  mode: always\n  ceph.user: reader\n",
    ],
    ids=["flat", "nested", "mixed", "for-all-catalogs"],
)
def test_settings_in_the_configuration_file(configure, rest):
    configure(rest)
    with lo.load_catalog() as catalog:
        assert catalog.offload_settings == Settings(mode="never", ceph_user="reader")


def test_arguments_beat_variables_which_beat_the_file(configure, monkeypatch):
    configure("    offload:\n      mode: never\n      pool: file\n      ceph.user: file\n")
    monkeypatch.setenv("PYICEBERG_CATALOG__PROD__OFFLOAD__POOL", "variable")
    monkeypatch.setenv("PYICEBERG_CATALOG__PROD__OFFLOAD__CEPH__USER", "variable")
    with lo.load_catalog("prod", **{"offload.ceph.user": "argument"}) as catalog:
        assert catalog.offload_settings == Settings("never", "variable", ceph_user="argument")


def test_table_properties_are_no_settings(catalog):
    planted = {"offload.ceph.conf": "/elsewhere/ceph.conf", "offload.mode": "always"}
    table = catalog.create_table("db.t", SCHEMA, properties=planted)
    assert lo.offload(catalog.load_table("db.t")).offload_settings == Settings()
    assert table.offload_settings == Settings()


def test_a_plain_table_takes_the_settings_of_its_catalog(catalog_properties):
    with SqlCatalog("plain", **catalog_properties, **{"offload.pool": "copies"}) as catalog:
        catalog.create_namespace("db")
        table = catalog.create_table("db.t", SCHEMA, properties={"offload.mode": "always"})
    assert lo.offload(table, {"offload.window": "2"}).offload_settings == Settings(
        pool="copies", window=2
    )


@pytest.mark.parametrize(
    ("name", "properties", "message"),
    [
        ("prod", {"offload.mod": "auto"}, "did you mean 'offload.mode'"),
        ("prod", {"offload": {"mode": "sometimes"}}, "use 'auto'"),
        ("prd", {}, "unknown catalog 'prd'.*did you mean 'prod'"),
        ("other", {"uri": "ftp://nothing"}, "cannot load catalog 'other'"),
        ("other", {"uri": "sqlite:////no/such/folder/catalog.db"}, "cannot reach catalog"),
    ],
)
def test_bad_configuration(configure, name, properties, message):
    configure()
    with pytest.raises(lo.OffloadError, match=message):
        lo.load_catalog(name, **properties)


@pytest.mark.parametrize("name", ["db.absent", "absent.t"])
def test_an_unknown_table_is_our_error_and_pyicebergs(catalog, name):
    with pytest.raises(lo.OffloadError, match=f"Table does not exist: {name}") as caught:
        catalog.load_table(name)
    assert isinstance(caught.value, NoSuchTableError)
    assert not catalog.table_exists(name)


def test_a_table_without_its_namespace(catalog):
    with pytest.raises(lo.OffloadError, match=r"name it as namespace\.table") as caught:
        catalog.load_table("t")
    assert isinstance(caught.value, ValueError)
