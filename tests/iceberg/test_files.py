"""Every kind of FileIO opens data files, and local ones stay recognisable as local."""

import io
from pathlib import Path

import fsspec
import pytest
from pyiceberg import types as t
from pyiceberg.io import FileIO, InputFile
from pyiceberg.io.fsspec import FsspecFileIO, FsspecInputFile
from pyiceberg.io.pyarrow import PyArrowFileIO

import lakehouse_offload as lo
from lakehouse_offload.storage.files import LocalFile
from tests.iceberg.answers import schema_of
from tests.iceberg.builder import TableBuilder


class CustomFile(InputFile):
    def __init__(self, location, opener):
        super().__init__(location)
        self.opener = opener

    def __len__(self):
        return Path(self.location).stat().st_size

    def exists(self):
        return Path(self.location).exists()

    def open(self, seekable=True):
        return self.opener(Path(self.location))


class CustomIO(FileIO):
    new_output = delete = None

    def __init__(self, make_file):
        self.make_file = make_file

    def new_input(self, location):
        return self.make_file(location)


def through_fsspec(location):
    return FsspecInputFile(location, fsspec.filesystem("dir", path="/", target_protocol="file"))


@pytest.mark.parametrize(
    ("file_io", "is_local"),
    [
        (PyArrowFileIO(), True),
        (FsspecFileIO({}), True),
        (CustomIO(through_fsspec), False),
        (CustomIO(lambda it: CustomFile(it, lambda path: path.open("rb"))), True),
        (CustomIO(lambda it: CustomFile(it, lambda path: io.BytesIO(path.read_bytes()))), False),
    ],
    ids=["pyarrow", "fsspec", "fsspec-remote", "custom-local", "custom-stream"],
)
def test_file_io(tmp_path, file_io, is_local):
    built = TableBuilder(tmp_path, schema_of(x=t.LongType()), version=3, row_group_rows=2)
    built.append([{"x": x} for x in range(9)])
    built.delete_positions(lambda row: row["x"] == 4)
    built.delete_keys(["x"], [{"x": 6}])
    table = lo.offload(built.table())
    table.io = file_io
    assert table.scan("x > 2").to_arrow()["x"].to_pylist() == [3, 5, 7, 8]
    assert isinstance(table.source().open(built.files[0].location), LocalFile) == is_local

    Path(built.files[0].location).unlink()
    with pytest.raises(FileNotFoundError, match=built.files[0].location) as caught:
        table.scan().to_arrow()
    assert isinstance(caught.value, lo.OffloadError)
