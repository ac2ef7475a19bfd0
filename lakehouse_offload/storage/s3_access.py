"""The one way to reach S3. pyiceberg's properties and deltalake's options both become an
`S3Access`, which makes every client: pyarrow's to read and list, and boto3's to upload.

Only the files of an Iceberg table are read otherwise, through the FileIO that the table came with.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from cachetools.func import ttl_cache
from pyarrow import fs

from lakehouse_offload.errors import InvalidInputError, UnsupportedError

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

# Clients are shared for this long, which saves connecting and bounds how old their keys can be.
_CLIENT_SECONDS = 60
_ANY_REGION = "us-east-1"
_S3_LOCATION = re.compile(r"s3[an]?://([^/]+)/?(.*)", re.IGNORECASE | re.DOTALL)
_STORAGE_OPTIONS = {
    "s3.endpoint": "AWS_ENDPOINT_URL",
    "s3.region": "AWS_REGION",
    "s3.access-key-id": "AWS_ACCESS_KEY_ID",
    "s3.secret-access-key": "AWS_SECRET_ACCESS_KEY",
    "s3.session-token": "AWS_SESSION_TOKEN",
}


def is_s3(location: str) -> bool:
    return _S3_LOCATION.fullmatch(location) is not None


def split_s3(location: str) -> tuple[str, str]:
    """Return the bucket and the key. Nothing is unquoted: tables record keys as they are."""
    if match := _S3_LOCATION.fullmatch(location):
        return match[1], match[2]
    raise InvalidInputError(f"{location!r} is not an S3 location such as s3://bucket/key")


@dataclass(frozen=True)
class S3Access:
    """What is None is left to the AWS environment variables and configuration files."""

    endpoint: str | None = None
    region: str | None = None
    access_key: str | None = None
    secret_key: str | None = field(default=None, repr=False)
    session_token: str | None = field(default=None, repr=False)
    profile: str | None = None
    role_arn: str | None = None
    role_session_name: str | None = None
    signer: str | None = None
    """The name of a service that signs requests for a caller who has no keys."""
    anonymous: bool = False
    has_customer_key: bool = False
    proxy: str | None = field(default=None, repr=False)
    virtual_addressing: bool = False
    allow_invalid_certificates: bool = False
    connect_seconds: float | None = None
    request_seconds: float | None = None
    upload_options: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def from_iceberg(cls, properties: Mapping[str, Any]) -> "S3Access":
        def value(name: str) -> str | None:
            return _first(properties, f"s3.{name}", f"client.{name}")

        def seconds(name: str) -> float | None:
            try:
                return float(text) if (text := value(name)) else None
            except ValueError:
                raise InvalidInputError(f"s3.{name} is {text!r}; use a number of seconds") from None

        return cls(
            endpoint=_with_scheme(value("endpoint")),
            region=value("region"),
            access_key=value("access-key-id"),
            secret_key=value("secret-access-key"),
            session_token=value("session-token"),
            profile=value("profile-name"),
            role_arn=value("role-arn"),
            role_session_name=value("role-session-name"),
            signer=value("signer"),
            anonymous=_is_true(value("anonymous")),
            proxy=value("proxy-uri"),
            virtual_addressing=_is_true(value("force-virtual-addressing")),
            connect_seconds=seconds("connect-timeout"),
            request_seconds=seconds("request-timeout"),
        )

    @classmethod
    def from_delta(cls, storage_options: Mapping[str, str]) -> "S3Access":
        options = {key.lower().removeprefix("aws_"): text for key, text in storage_options.items()}
        encryption = {
            "ServerSideEncryption": _first(options, "server_side_encryption"),
            "SSEKMSKeyId": _first(options, "sse_kms_key_id"),
        }
        return cls(
            endpoint=_with_scheme(
                _first(options, "endpoint_url", "endpoint")
                or _first(os.environ, "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
            ),
            region=_first(options, "region", "default_region") or _ambient_region() or _ANY_REGION,
            access_key=_first(options, "access_key_id"),
            secret_key=_first(options, "secret_access_key"),
            session_token=_first(options, "session_token", "token"),
            profile=_first(options, "profile"),
            role_arn=_first(options, "iam_role_arn", "s3_assume_role_arn"),
            anonymous=_is_true(_first(options, "skip_signature")),
            has_customer_key=bool(_first(options, "sse_customer_key_base64")),
            proxy=_first(options, "proxy_url"),
            virtual_addressing=_is_true(_first(options, "virtual_hosted_style_request"))
            or _first(options, "s3_addressing_style") == "virtual",
            allow_invalid_certificates=_is_true(_first(options, "allow_invalid_certificates")),
            upload_options=tuple((name, text) for name, text in encryption.items() if text),
        )

    def filesystem(self, bucket: str) -> fs.S3FileSystem:
        """Return the client for reading. Its paths are `bucket/key`."""
        endpoint = self.endpoint or os.environ.get("AWS_ENDPOINT_URL")
        access = replace(self, endpoint=endpoint, region=self.region or _ambient_region())
        return _filesystem(access, bucket, os.getpid())

    def client(self) -> "S3Client":
        """Return the client for writing."""
        # Writing as another identity than the one configured could bypass its limits.
        if self.role_arn or self.signer or self.has_customer_key:
            raise UnsupportedError(
                "aligned files cannot be written with an assumed role (s3.role-arn), remote "
                "signing (s3.signer) or a customer's encryption key; give plain access keys, or "
                "name an AWS profile that assumes the role in s3.profile-name"
            )
        # Importing boto3 takes longer than many scans do.
        import boto3
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError
        from botocore.handlers import validate_bucket_name

        config = Config(
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            s3={"addressing_style": "virtual" if self.virtual_addressing else "auto"},
            proxies=dict.fromkeys(("http", "https"), self.proxy) if self.proxy else None,
            connect_timeout=self.connect_seconds or 10,
            retries={"mode": "standard"},
            max_pool_connections=32,
        )
        try:
            client = boto3.Session(profile_name=self.profile).client(
                "s3",
                endpoint_url=self.endpoint,
                region_name=self.region,
                aws_access_key_id=self.access_key,
                aws_secret_access_key=self.secret_key,
                aws_session_token=self.session_token,
                verify=False if self.allow_invalid_certificates else None,
                config=config,
            )
        except (BotoCoreError, ValueError) as error:
            raise InvalidInputError(f"the S3 settings are not usable: {error}") from error
        # Ceph names the buckets of other tenants `tenant:bucket`, which AWS's rule forbids.
        client.meta.events.unregister("before-parameter-build.s3", validate_bucket_name)
        return client


@ttl_cache(maxsize=32, ttl=_CLIENT_SECONDS)
def _filesystem(access: S3Access, bucket: str, _process: int) -> fs.S3FileSystem:
    """A forked child must not share its parent's sockets, so it makes clients of its own."""
    endpoint, region = access.endpoint, access.region
    try:
        return fs.S3FileSystem(
            endpoint_override=endpoint,
            # Only Amazon is asked where a bucket lies, and only about its own buckets.
            region=region or (_ANY_REGION if endpoint else fs.resolve_s3_region(bucket)),
            access_key=access.access_key,
            secret_key=access.secret_key,
            session_token=access.session_token,
            role_arn=access.role_arn,
            session_name=access.role_session_name,
            anonymous=access.anonymous,
            proxy_options=access.proxy,
            force_virtual_addressing=access.virtual_addressing,
            connect_timeout=access.connect_seconds,
            request_timeout=access.request_seconds,
        )
    except (ValueError, OSError) as error:
        raise InvalidInputError(f"the S3 settings are not usable: {error}") from error


def _ambient_region() -> str | None:
    return _first(os.environ, "AWS_REGION", "AWS_DEFAULT_REGION")


def delta_options(properties: Mapping[str, Any]) -> dict[str, str]:
    """Return deltalake's options: `s3.*` keys translated, and `AWS_*` keys as they are."""
    options = {
        option: properties[key] for key, option in _STORAGE_OPTIONS.items() if properties.get(key)
    }
    if endpoint := options.get("AWS_ENDPOINT_URL"):
        options.setdefault("AWS_REGION", _ANY_REGION)
        options["AWS_ALLOW_HTTP"] = str(endpoint.startswith("http://")).lower()
    return options | {
        key.upper(): value for key, value in properties.items() if key.upper().startswith("AWS_")
    }


def _first(options: Mapping[str, Any], *names: str) -> str | None:
    return next((str(options[name]).strip() for name in names if options.get(name)), None)


def _is_true(text: str | None) -> bool:
    return (text or "").lower() in ("true", "t", "1", "yes", "y", "on")


def _with_scheme(endpoint: str | None) -> str | None:
    return f"https://{endpoint}" if endpoint and "://" not in endpoint else endpoint
