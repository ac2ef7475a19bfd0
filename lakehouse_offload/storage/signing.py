"""Signed GETs, with which a scan server reads one object by the caller's own right."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

from cachetools.func import ttl_cache
from pyarrow import fs

from lakehouse_offload.errors import NotOffloadableError, NotOnCephError
from lakehouse_offload.model.source import StoredFile
from lakehouse_offload.storage.s3_access import S3Access, is_s3, split_s3

# As long as S3 accepts any signed request, which allows for clocks that differ.
_LIFE_SECONDS = 900
_CREDENTIALS_SECONDS = 60
_NO_ENDPOINT = "no S3 endpoint is set", "set s3.endpoint to the gateway"


@dataclass(frozen=True)
class SignedGet:
    """A secret. It signs no range, so its holder can read any part of the object."""

    url: str = field(repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)


Signer = Callable[[str], SignedGet]


def signed_get(file: StoredFile) -> SignedGet:
    """Sign with the credentials that opened the file, or raise `NotOffloadableError`."""
    if not is_s3(file.location):
        raise NotOnCephError("a server reads only from S3")
    signer: Signer | None = getattr(file, "signer", None)
    if signer is None or file.version is None:
        raise NotOffloadableError(
            "the file was opened in a way that cannot sign for a server",
            "use S3 keys or a remote signer, with one of pyiceberg's own FileIOs",
        )
    return signer(file.location)


def sign_like(filesystem: fs.S3FileSystem, location: str) -> SignedGet:
    # pyarrow shows a client's options only in this way.
    (options,) = filesystem.__reduce__()[1]
    endpoint = options["endpoint_override"]
    if endpoint and "://" not in endpoint:
        endpoint = f"{options['scheme']}://{endpoint}"
    names = ("region", "access_key", "secret_key", "session_token", "role_arn", "anonymous")
    return _sign(S3Access(endpoint, **{name: options[name] for name in names}), location)


def sign_by_properties(properties: Mapping[str, Any], location: str) -> SignedGet:
    """Sign as pyiceberg's fsspec FileIO does, which may be through the catalog's signer."""
    access = S3Access.from_iceberg(properties)
    if not access.signer:
        return _sign(access, location)
    from pyiceberg.io.fsspec import SIGNERS

    request = _request(access, location)
    request.context["client_region"] = access.region or "us-east-1"
    try:
        SIGNERS[access.signer](dict(properties))(request)
    except Exception:  # HTTP, JSON and the catalog's authentication all fail in their own ways.
        raise NotOffloadableError("the catalog's signer gave no signature") from None
    return SignedGet(request.url, dict(request.headers))


def _sign(access: S3Access, location: str) -> SignedGet:
    from botocore.auth import S3SigV4QueryAuth
    from botocore.credentials import Credentials

    request = _request(access, location)
    if access.anonymous:
        return SignedGet(request.url)
    if access.role_arn:
        raise NotOffloadableError(
            "a role that pyarrow assumes cannot sign for a server",
            "give the role's temporary keys, in place of s3.role-arn",
        )
    if access.access_key and access.secret_key:
        keys = Credentials(access.access_key, access.secret_key, access.session_token or None)
    else:
        keys = _ambient_keys(access.profile, os.environ.get("AWS_ACCESS_KEY_ID"))
    S3SigV4QueryAuth(keys, "s3", access.region or "us-east-1", _LIFE_SECONDS).add_auth(request)
    return SignedGet(request.url)


def _request(access: S3Access, location: str) -> Any:
    from botocore.awsrequest import AWSRequest

    if not (endpoint := access.endpoint or os.environ.get("AWS_ENDPOINT_URL")):
        raise NotOnCephError(*_NO_ENDPOINT)
    # A gateway always takes the bucket in the path, even if it also takes it in the host's name.
    return AWSRequest("GET", f"{endpoint.rstrip('/')}/{quote('/'.join(split_s3(location)))}")


@ttl_cache(ttl=_CREDENTIALS_SECONDS)
def _ambient_keys(profile: str | None, _key_in_environment: str | None) -> Any:
    import botocore.exceptions
    import botocore.session

    try:
        if found := botocore.session.Session(profile=profile).get_credentials():
            return found.get_frozen_credentials()
    except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
        pass
    raise NotOffloadableError("no S3 credentials were found to sign with", "set s3.access-key-id")
