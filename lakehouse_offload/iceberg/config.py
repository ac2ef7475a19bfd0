"""The `offload.*` keys of pyiceberg's configuration: .pyiceberg.yaml and PYICEBERG_* variables."""

from collections.abc import Iterator, Mapping
from typing import Any

from pyiceberg.catalog import Catalog, MetastoreCatalog
from pyiceberg.utils.config import Config

from lakehouse_offload.settings import Settings


def configured_settings(config: Config, catalog_name: str) -> Settings:
    """Return the settings of a catalog's section, over those at the top of the configuration."""
    section = config.get_catalog_config(catalog_name) or {}
    top = {key: value for key, value in config.config.items() if key != "catalog"}
    return with_properties(with_properties(Settings(), top), section)


def plain_catalog_settings(catalog: Catalog) -> Settings:
    """Return the settings for the tables of a catalog that pyiceberg itself loaded."""
    settings = configured_settings(Config(), catalog.name)
    # A REST catalog's properties include what its server sent, which is not the caller's word.
    from_caller = isinstance(catalog, MetastoreCatalog)
    return with_properties(settings, catalog.properties) if from_caller else settings


def with_properties(settings: Settings, properties: Mapping[str, Any] | None) -> Settings:
    """Apply keys that are flat, nested or both. Flat ones win, since variables arrive flat."""
    return settings.updated(dict(_flattened(properties or {}, prefix="")))


def _flattened(properties: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in properties.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
    for key, value in properties.items():
        if value is not None and not isinstance(value, Mapping):
            yield f"{prefix}{key}", value
