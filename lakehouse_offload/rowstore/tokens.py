"""The token by which a scan server decides who may read a table's pending rows.

It is a small object in a hidden folder among the data files, so whoever may read those may read
it. Its place, content and time are recorded beside the row objects, where only Ceph users write.
A copy that a former reader puts elsewhere, or in another tenant's bucket, has another time.
"""

import hashlib
import json
import secrets

from lakehouse_offload.rowstore.objects import RowObjects
from lakehouse_offload.storage.s3_access import is_s3
from lakehouse_offload.writing.table import TableWriter

HISTORY_KEY = "token"
_FORMAT_VERSION = 1


def token_folder(generation: str) -> str:
    return f"/_offload_rows/{generation}/"


def recorded_token(history: dict[str, str]) -> tuple[str, str] | None:
    """Return the token's location and its `fingerprint`."""
    fields = json.loads(history.get(HISTORY_KEY, "{}"))
    is_known = fields.get("format_version") == _FORMAT_VERSION
    return (fields["location"], fields["fingerprint"]) if is_known else None


def fingerprint(content: bytes, modified_seconds: float) -> str:
    return f"{int(modified_seconds)}:{hashlib.sha256(content).hexdigest()}"


def ensure_token(objects: RowObjects, writer: TableWriter) -> None:
    """Give a table on S3 its token, unless the recorded one is still in its place."""
    if not is_s3(writer.data_folder):
        return
    folder = writer.data_folder + token_folder(objects.definition.generation)

    def listed() -> dict[str, int]:
        files = writer.store.list_files(folder.rstrip("/"))
        return {file.location: int(file.modified) for file in files}

    location, known = recorded_token(objects.read_history()) or ("", "")
    if location and known.startswith(f"{listed().get(location)}:"):
        return
    stale, location = location, folder + secrets.token_hex(8)
    content = f"lakehouse-offload rows token {_FORMAT_VERSION}\n{secrets.token_hex()}\n".encode()
    with writer.store.create(location) as file:
        file.write(content)
    fields = {"location": location, "fingerprint": fingerprint(content, listed()[location])}
    objects.write_history(HISTORY_KEY, json.dumps({"format_version": _FORMAT_VERSION, **fields}))
    if stale.startswith(folder):
        writer.store.delete(stale)


def remove_token(objects: RowObjects, writer: TableWriter) -> None:
    if is_s3(writer.data_folder):
        folder = writer.data_folder + token_folder(objects.definition.generation)
        for file in list(writer.store.list_files(folder.rstrip("/"))):
            writer.store.delete(file.location)
