"""S3 locations, and how to reach them as pyiceberg's properties or deltalake's options say."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lakehouse_offload.errors import InvalidInputError, UnsupportedError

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
    proxy: str | None = field(default=None, repr=False)
    virtual_addressing: bool = False
    allow_invalid_certificates: bool = False
    upload_options: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def from_iceberg(cls, properties: Mapping[str, Any]) -> "S3Access":
        def value(name: str) -> str | None:
            return _first(properties, f"s3.{name}", f"client.{name}")

        # Writing as another identity than the one configured could bypass its limits.
        if value("role-arn") or value("signer"):
            raise UnsupportedError(
                "aligned files cannot be written through s3.role-arn or s3.signer; "
                "give the role's keys as s3.access-key-id, s3.secret-access-key and "
                "s3.session-token, or name an AWS profile that assumes it in s3.profile-name"
            )
        return cls(
            endpoint=_with_scheme(value("endpoint")),
            region=value("region"),
            access_key=value("access-key-id"),
            secret_key=value("secret-access-key"),
            session_token=value("session-token"),
            profile=value("profile-name"),
            proxy=value("proxy-uri"),
            virtual_addressing=_is_true(value("force-virtual-addressing")),
        )

    @classmethod
    def from_delta(cls, storage_options: Mapping[str, str]) -> "S3Access":
        options = {key.lower().removeprefix("aws_"): text for key, text in storage_options.items()}
        if _first(options, "sse_customer_key_base64", "iam_role_arn", "s3_assume_role_arn"):
            raise UnsupportedError(
                "aligned files cannot be written with a customer's encryption key or an assumed "
                "role; give plain access keys, or use `lakehouse-offload copy`"
            )
        encryption = {
            "ServerSideEncryption": _first(options, "server_side_encryption"),
            "SSEKMSKeyId": _first(options, "sse_kms_key_id"),
        }
        return cls(
            endpoint=_with_scheme(_first(options, "endpoint_url", "endpoint")),
            region=_first(options, "region", "default_region"),
            access_key=_first(options, "access_key_id"),
            secret_key=_first(options, "secret_access_key"),
            session_token=_first(options, "session_token", "token"),
            profile=_first(options, "profile"),
            proxy=_first(options, "proxy_url"),
            virtual_addressing=_is_true(_first(options, "virtual_hosted_style_request"))
            or _first(options, "s3_addressing_style") == "virtual",
            allow_invalid_certificates=_is_true(_first(options, "allow_invalid_certificates")),
            upload_options={name: text for name, text in encryption.items() if text},
        )


def delta_options(properties: Mapping[str, Any]) -> dict[str, str]:
    """Return deltalake's options: `s3.*` keys translated, and `AWS_*` keys as they are."""
    options = {
        option: properties[key] for key, option in _STORAGE_OPTIONS.items() if properties.get(key)
    }
    if endpoint := options.get("AWS_ENDPOINT_URL"):
        options.setdefault("AWS_REGION", "us-east-1")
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
