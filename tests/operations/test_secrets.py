"""No key, Ceph's or S3's, appears in a pickle, a repr, a profile, an error or a log."""

import logging
import os
import pickle
import re
import subprocess
import sys
import traceback
from pathlib import Path

import pyarrow as pa
import pytest

import lakehouse_offload as lo
from lakehouse_offload.formats.tables import source_of
from tests.lakes import DeltaLake, IcebergLake, numbered
from tests.operating import run_command

COUNT_PICKLED = """
import pickle, sys
for kept in pickle.load(sys.stdin.buffer):
    kept = kept.scan() if hasattr(kept, "scan") else kept
    print(len(kept.to_arrow() if hasattr(kept, "to_arrow") else kept.to_table()))
"""


@pytest.fixture
def secrets(cluster):
    keyring = Path(cluster.properties["offload.ceph.keyring"]).read_text()
    return [cluster.properties["s3.secret-access-key"], *re.findall(r"key = (\S+)", keyring)]


@pytest.fixture
def lakes(cluster, s3_prefix, tmp_path):
    kinds = {"iceberg": IcebergLake, "delta": DeltaLake}
    lakes = [make(tmp_path, f"{s3_prefix}/{kind}", cluster) for kind, make in kinds.items()]
    for lake in lakes:
        lake.create(numbered(0, 1)[:0])
        lake.append_aligned(numbered(0, 10))
    return lakes


def assert_hidden(secrets, *texts):
    assert [secret[:6] for secret in secrets for text in texts if secret in text] == []


def test_pickles(cluster, lakes, secrets):
    iceberg, delta = (lake.offloaded() for lake in lakes)
    files = lo.open_parquet(lakes[1].files()[0], cluster.properties)
    kept = [iceberg, iceberg.scan(), lo.to_dataset(lakes[0].open()), lo.to_dataset(delta), files]
    for lake in lakes:
        rows = lo.enable_rows(lake.offloaded(), ["id"], objects=1)
        rows.delete({"id": 0})
        kept.append(lo.to_dataset(rows.table))
    pickled = pickle.dumps(kept)
    assert_hidden(secrets, pickled.decode("latin-1"))
    assert pickle.loads(pickled)[-1].count_rows() == 9
    assert pickle.loads(pickled)[0].scan("id > 4").count() == 5

    def load_elsewhere(**variables):
        line = [sys.executable, "-c", COUNT_PICKLED]
        return subprocess.run(line, input=pickled, capture_output=True, env=os.environ | variables)

    keys = {key: value for key, value in cluster.storage_options.items() if "KEY" in key}
    done = load_elsewhere(**keys)
    assert done.stdout.split() == [b"10"] * 5 + [b"9"] * 2, done.stderr
    assert b"set AWS_ACCESS_KEY_ID" in load_elsewhere().stderr


def test_reprs_profiles_errors_and_logs(cluster, lakes, secrets, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    for lake in lakes:
        table = lake.offloaded()
        with lo.profile() as profile:
            assert len(pa.table(lo.to_dataset(table))) == 10
        source = source_of(table)
        shown = [table, lo.to_dataset(table), source, source.settings, lo.status(table)]
        assert_hidden(secrets, repr([*shown, profile, profile.decisions]))

    wrong = cluster.properties["s3.secret-access-key"] + "x"
    properties = {**lakes[0].properties, "s3.secret-access-key": wrong}
    options = {**cluster.storage_options, "AWS_SECRET_ACCESS_KEY": wrong}
    for refused in (
        lambda: lo.load_catalog("test", **properties).load_table("db.t"),
        lambda: lo.DeltaTable(lakes[1].location, storage_options=options),
        lambda: lo.open_parquet(lakes[1].files()[0], properties),
        lambda: lo.load_catalog("test", uri=f"sqlite://user:{wrong}@/{wrong[:3]}/catalog.db"),
        lambda: lo.load_catalog("test", uri=f"unknown://user:{wrong}@127.0.0.1/catalog"),
    ):
        with pytest.raises(lo.OffloadError) as caught:
            refused()
        assert_hidden(secrets, *traceback.format_exception(caught.value))
    done = run_command("status", lakes[1].location, properties=properties)
    assert done.returncode == 1
    assert_hidden(secrets, done.stdout, done.stderr, caplog.text, *capfd.readouterr())
    logs = (cluster.directory / "log").glob("osd.*")
    assert_hidden(secrets, *(log.read_text(errors="replace") for log in logs))
