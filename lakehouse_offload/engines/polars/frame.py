"""A dataset as a Polars LazyFrame, whose columns, filter and limit reach storage."""

from collections.abc import Iterator
from functools import partial

import polars as pl
from polars.io.plugins import register_io_source

from lakehouse_offload.engines.arrow.dataset import SourceDataset
from lakehouse_offload.engines.arrow.scanner import SourceScanner, testable_columns
from lakehouse_offload.engines.polars.filters import necessary_predicate
from lakehouse_offload.model.predicate import TRUE, Predicate


def lazy_frame(dataset: SourceDataset) -> pl.LazyFrame:
    return register_io_source(
        partial(_frames, dataset),
        schema=pl.Schema(dataset.schema),
        explain_name="lakehouse-offload",
        explain_detail=dataset.source.name,
    )


def _frames(
    dataset: SourceDataset,
    names: list[str] | None,
    condition: pl.Expr | None,
    limit: int | None,
    _batch_rows: int | None,
) -> Iterator[pl.DataFrame]:
    """`names` include those that `condition` reads. `limit` counts rows before it applies."""
    source, schema = dataset.source, dataset.schema
    predicate: Predicate = TRUE
    if condition is not None and limit is None:
        predicate = necessary_predicate(testable_columns(source, schema, names), condition)
    scanner = SourceScanner(source, schema, names, dataset.condition, predicate=predicate)
    for batch in scanner.stream(limit):
        frame = pl.DataFrame(batch) if batch.num_columns else pl.DataFrame(height=len(batch))
        yield frame if condition is None else frame.filter(condition)
