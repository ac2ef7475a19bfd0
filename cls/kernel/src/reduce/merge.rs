//! Reduces what several row groups returned once more, so that a file has one small answer.

use arrow_array::{BooleanArray, RecordBatch};
use arrow_select::filter::filter_record_batch;
use offload_protocol::{Aggregation, Top};

use super::{Aggregator, BATCH_ROWS, first_rows};
use crate::Result;
use crate::batches::Batches;
use crate::columns::Stream;

/// Aggregate the columns of `rows`.
pub fn aggregate_rows(plan: &Aggregation, rows: &RecordBatch) -> Result<Vec<RecordBatch>> {
    let aggregator = Aggregator::new(plan, None)?;
    let mut batches = batches_of(rows, 0..rows.num_columns());
    std::iter::from_fn(|| aggregator.next_partial(&mut batches).transpose()).collect()
}

/// Keep at least those of `rows` that sort first.
pub fn top_rows(plan: &Top, rows: &RecordBatch) -> Result<RecordBatch> {
    let keys = batches_of(rows, plan.keys.iter().map(|key| key.column as usize));
    Ok(filter_record_batch(rows, &BooleanArray::new(first_rows(plan, keys)?, None))?)
}

fn batches_of(rows: &RecordBatch, columns: impl Iterator<Item = usize>) -> Batches {
    let streams = columns.map(|column| Stream::Kept(rows.column(column).clone()));
    Batches::new(streams.collect(), BATCH_ROWS, rows.num_rows())
}
