"""Our rows for pyarrow's C++ code, which never calls the methods of a Python subclass.

Joins, unions, Acero and `Scanner.from_dataset` read a dataset's fragments directly. Ours are Arrow
IPC files that exist only while they are open, and that our scan fills.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import pyarrow as pa
import pyarrow.dataset as ds
from pyarrow import fs

from lakehouse_offload.errors import UnsupportedError

Rows = Callable[[], pa.Table]


def dataset_of_parts(schema: pa.Schema, parts: Sequence[tuple[str, Rows]]) -> ds.Dataset:
    """Return a plain pyarrow dataset with a fragment for each named part, read on demand."""
    files = {f"{number}/{name}": rows for number, (name, rows) in enumerate(parts)}
    filesystem = fs.PyFileSystem(_ScannedFiles(files))
    ipc = ds.IpcFileFormat()
    return ds.FileSystemDataset(
        [ipc.make_fragment(path, filesystem) for path in files], schema, ipc
    )


class _ScannedFiles(fs.FileSystemHandler):  # type: ignore[misc]
    def __init__(self, files: dict[str, Rows]) -> None:
        self._files = files

    def get_type_name(self) -> str:
        return "lakehouse-offload"

    def normalize_path(self, path: str) -> str:
        return path

    def get_file_info(self, paths: list[str]) -> list[fs.FileInfo]:
        return [fs.FileInfo(path, fs.FileType.File) for path in paths]

    def open_input_file(self, path: str) -> pa.NativeFile:
        rows = self._files[path]().unify_dictionaries()
        sink = pa.BufferOutputStream()
        with pa.ipc.new_file(sink, rows.schema) as writer:
            writer.write(rows)
        return pa.BufferReader(sink.getvalue())

    open_input_stream = open_input_file

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedError("the fragments of an offloaded dataset can only be read")

    get_file_info_selector = create_dir = delete_dir = delete_dir_contents = _refuse
    delete_root_dir_contents = delete_file = move = copy_file = _refuse
    open_output_stream = open_append_stream = _refuse
