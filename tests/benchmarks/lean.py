"""Steps whose memory is measured, for a new process that imports no other reader."""

import lakehouse_offload as lo
from lakehouse_offload.devcluster.cluster import Cluster
from tests.benchmarks.meter import measure


def measure_step(cluster_directory, properties, identifier, step, *arguments):
    catalog = lo.load_catalog("bench", **properties)
    work = step(catalog, identifier, *arguments)
    return measure(Cluster(cluster_directory), work)[1]


def restripe(catalog, identifier):
    table, run = catalog.load_table(identifier), lo.restripe
    return lambda: run(table)


def stream(catalog, identifier, row_filter, limit):
    table = catalog.load_table(identifier)
    # Loads code and connects.
    table.scan("l_orderkey = 5999975").count()
    return lambda: sum(map(len, table.scan(row_filter, limit=limit).to_arrow_batch_reader()))


def rewrite_plainly(catalog, identifier):
    import pyiceberg.catalog

    plain = pyiceberg.catalog.load_catalog(catalog.name, **catalog.properties)
    table = plain.load_table(identifier)
    copy = plain.create_table(f"{identifier}_copy", table.schema(), f"{table.location()}_copy")
    return lambda: copy.append(table.scan().to_arrow())
