"""The `offload.*` keys of pyiceberg's configuration: .pyiceberg.yaml and PYICEBERG_* variables."""

from pyiceberg.catalog import Catalog, MetastoreCatalog
from pyiceberg.table import Table
from pyiceberg.utils.config import Config

from lakehouse_offload.settings import Settings


def configured_settings(config: Config, catalog_name: str) -> Settings:
    """Return the settings of a catalog's section, over those at the top of the configuration."""
    section = config.get_catalog_config(catalog_name) or {}
    top = {key: value for key, value in config.config.items() if key != "catalog"}
    return Settings().updated(top).updated(section)


def settings_of(table: Table) -> Settings:
    """Return the caller's settings. A table's own properties are never consulted."""
    return getattr(table, "offload_settings", None) or _plain_settings(table.catalog)


def catalog_settings(catalog: Catalog) -> Settings:
    return getattr(catalog, "offload_settings", None) or _plain_settings(catalog)


def _plain_settings(catalog: Catalog) -> Settings:
    """Return the settings for the tables of a catalog that pyiceberg itself loaded."""
    settings = configured_settings(Config(), catalog.name)
    # A REST catalog's properties include what its server sent, which is not the caller's word.
    from_caller = isinstance(catalog, MetastoreCatalog)
    return settings.updated(catalog.properties) if from_caller else settings
