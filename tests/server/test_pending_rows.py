"""Readers who hold only S3 keys see pending rows, if they may read the table's data."""

from dataclasses import asdict

import pytest

import lakehouse_offload as lo
from lakehouse_offload.errors import NotOffloadableError, UnreadableError
from lakehouse_offload.formats.tables import live_operations_of
from lakehouse_offload.storage.signing import signed_get
from tests.lakes import LAKES, numbered
from tests.server.tickets import ask


@pytest.fixture(params=LAKES)
def lake(request, cluster, tmp_path, s3_prefix):
    lake = LAKES[request.param](tmp_path, s3_prefix, cluster)
    lake.create(numbered(0, 100))
    lake.writer = lake.offloaded(**cluster.properties)
    lake.pending = lo.enable_rows(lake.writer, "id", objects=2)
    lake.pending.update({"id": 1}, {"text": "changed"})
    lake.pending.delete({"id": 2})
    lake.properties = {}
    if request.param == "iceberg":
        for key in [key for key in lake.catalog.properties if key.startswith("offload.")]:
            del lake.catalog.properties[key]
    yield lake
    lo.disable_rows(lake.writer, discard=True)


def first_texts(lake, server):
    rows = lake.offloaded_rows("id < 4", **server.properties)
    return dict(zip(rows["id"].to_pylist(), rows["text"].to_pylist(), strict=True))


def tokens(gateway, lake):
    listed = gateway.client.list_objects_v2(
        Bucket="lake", Prefix=lake.location[len("s3://lake/") :]
    )
    return [
        f"s3://lake/{one['Key']}" for one in listed["Contents"] if "/_offload_rows/" in one["Key"]
    ]


def test_pending_rows_are_read_until_they_are_flushed_and_after(lake, server, gateway):
    wanted = {0: "row 000", 1: "changed", 3: "row 757"}
    with lo.profile() as profile:
        assert first_texts(lake, server) == wanted
    assert profile.row_objects_offloaded + profile.row_objects_local == 2
    with pytest.raises(UnreadableError, match="cannot reach the row objects"):
        lake.offloaded_rows("id < 4")
    lake.append(numbered(100, 101))
    rows = lo.open_rows(lake.offloaded(**server.properties))
    assert (rows.get({"id": 1})["text"], rows.get({"id": 2})) == ("changed", None)
    with pytest.raises(UnreadableError):
        rows.delete({"id": 3})
    lake.pending.flush()
    assert first_texts(lake, server) == wanted
    lo.disable_rows(lake.writer)
    assert not tokens(gateway, lake)


@pytest.mark.parametrize("lake", ["delta"], indirect=True)
def test_only_the_token_itself_opens_them_and_only_for_reading(lake, server, gateway, stranger):
    (token,) = tokens(gateway, lake)
    definition = live_operations_of(lake.writer).latest().definition.to_text()

    def read(file, method="read", user=gateway):
        signed = asdict(signed_get(file)) if user is gateway else user.sign(file.location)
        fields = {"operation": "rows", "definition": definition, "method": method, "number": 0}
        return ask(server, fields | signed)

    assert read(gateway.open(token))
    with pytest.raises(NotOffloadableError, match="only reads"):
        read(gateway.open(token), "write_rows")
    with pytest.raises(NotOffloadableError, match="did not accept"):
        read(gateway.open(token), user=stranger)
    gateway.copy(token, copy := f"{lake.location}/copy")
    with pytest.raises(NotOffloadableError, match="not the recorded one"):
        read(gateway.open(copy))
    held = lo.open_rows(lake.offloaded(**server.properties))
    assert held.get({"id": 1})["text"] == "changed"
    gateway.delete(token)
    with pytest.raises(UnreadableError):
        first_texts(lake, server)
    lo.enable_rows(lake.writer, "id")
    assert first_texts(lake, server)[1] == held.get({"id": 1})["text"] == "changed"
