"""The `offload.*` keys of pyiceberg's configuration: .pyiceberg.yaml and PYICEBERG_* variables."""

from pyiceberg.catalog import Catalog, MetastoreCatalog
from pyiceberg.utils.config import Config

from lakehouse_offload.settings import Settings


def configured_settings(config: Config, catalog_name: str) -> Settings:
    """Return the settings of a catalog's section, over those at the top of the configuration."""
    section = config.get_catalog_config(catalog_name) or {}
    top = {key: value for key, value in config.config.items() if key != "catalog"}
    return Settings().updated(top).updated(section)


def plain_catalog_settings(catalog: Catalog) -> Settings:
    """Return the settings for the tables of a catalog that pyiceberg itself loaded."""
    settings = configured_settings(Config(), catalog.name)
    # A REST catalog's properties include what its server sent, which is not the caller's word.
    from_caller = isinstance(catalog, MetastoreCatalog)
    return settings.updated(catalog.properties) if from_caller else settings
