"""Print one of the configurations in this folder, filled in for a throwaway cluster.

Usage: python catalogs/configure.py catalogs/sql/s3.yaml DIR [NAME=VALUE ...] > .pyiceberg.yaml
"""

import json
from pathlib import Path
from string import Template

import click

from lakehouse_offload import OffloadError
from lakehouse_offload.devcluster.cluster import Cluster

FROM_PROPERTIES = {
    "CEPH_CONF": "offload.ceph.conf",
    "CEPH_USER": "offload.ceph.user",
    "CEPH_KEYRING": "offload.ceph.keyring",
    "POOL": "offload.pool",
    "S3_ENDPOINT": "s3.endpoint",
    "S3_REGION": "s3.region",
    "S3_ACCESS_KEY": "s3.access-key-id",
    "S3_SECRET_KEY": "s3.secret-access-key",
}
LOCAL_SERVERS = {
    "REST_URI": "http://127.0.0.1:8181",
    "GLUE_ENDPOINT": "http://127.0.0.1:5000",
    "GLUE_REGION": "us-east-1",
    "GLUE_ACCESS_KEY": "moto",
    "GLUE_SECRET_KEY": "moto",
}


def values_for(cluster: Cluster) -> dict[str, str]:
    properties = cluster.properties
    values = {name: properties[key] for name, key in FROM_PROPERTIES.items() if key in properties}
    values["DATABASE_URI"] = f"sqlite:///{cluster.directory}/catalog.db"
    values["S3_WAREHOUSE"] = "s3://lake/warehouse"
    if cluster.cephfs:
        values["CEPHFS_WAREHOUSE"] = str(cluster.cephfs.resolve() / "warehouse")
    return values | LOCAL_SERVERS


@click.command(help=__doc__)
@click.argument("template", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("directory")
@click.argument("assignments", nargs=-1)
def main(template: Path, directory: str, assignments: tuple[str, ...]) -> None:
    try:
        values = values_for(Cluster(directory))
    except OffloadError as error:
        raise click.ClickException(str(error)) from error
    for assignment in assignments:
        name, is_pair, value = assignment.partition("=")
        if not is_pair or f"${{{name}}}" not in template.read_text():
            raise click.UsageError(f"{name!r} is not NAME=VALUE with a name in {template}")
        values[name] = value
    # Each name stands inside double quotes, where YAML takes JSON's escapes.
    quoted = {name: json.dumps(value, ensure_ascii=False)[1:-1] for name, value in values.items()}
    try:
        click.echo(Template(template.read_text()).substitute(quoted), nl=False)
    except KeyError as error:
        message = (
            f"the cluster gives no {error.args[0]}; start it with --s3, or with FUSE for CephFS"
        )
        raise click.ClickException(message) from error


if __name__ == "__main__":
    main()
