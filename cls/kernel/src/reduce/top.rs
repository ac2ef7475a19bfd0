//! Top-N. It reads only the sort keys, so that other columns are decoded for the winners alone.

use std::collections::BinaryHeap;

use arrow_array::{Array, ArrayRef};
use arrow_buffer::{BooleanBuffer, BooleanBufferBuilder};
use arrow_row::{RowConverter, SortField};
use arrow_schema::SortOptions;
use offload_protocol::{SortColumn, Top};

use crate::Result;
use crate::batches::Batches;
use crate::lanes::sortable;

const MAX_KEY_BYTES: usize = 64 << 20;

/// Which rows of `batches`, whose columns are the sort keys, sort first. Earlier rows win ties.
/// The answer is shorter than `batches` if time ran out.
pub fn first_rows(top: &Top, mut batches: Batches) -> Result<BooleanBuffer> {
    let mut best: BinaryHeap<(Box<[u8]>, usize)> = BinaryHeap::new();
    let (mut seen, mut key_bytes) = (0, 0);
    while let Some((columns, rows)) = batches.next_batch()? {
        let columns: Vec<ArrayRef> = columns.into_iter().map(sortable).collect();
        let fields = top.keys.iter().zip(&columns).map(|(key, column)| sort_field(key, column));
        let keys = RowConverter::new(fields.collect())?.convert_columns(&columns)?;
        for (row, key) in keys.iter().enumerate() {
            if best.len() as u64 == top.count {
                if best.peek().is_none_or(|(worst, _)| key.data() >= &worst[..]) {
                    continue;
                }
                key_bytes -= best.pop().map_or(0, |(worst, _)| worst.len());
            }
            key_bytes += key.data().len();
            best.push((key.data().into(), seen + row));
        }
        seen += rows;
        if key_bytes > MAX_KEY_BYTES {
            // More rows than were asked for are still a right answer.
            return Ok(BooleanBuffer::new_set(seen + batches.remaining));
        }
        if batches.is_late() {
            break;
        }
    }
    let mut winners = BooleanBufferBuilder::new(seen);
    winners.append_n(seen, false);
    best.iter().for_each(|&(_, row)| winners.set_bit(row, true));
    Ok(winners.finish())
}

fn sort_field(key: &SortColumn, column: &ArrayRef) -> SortField {
    let options = SortOptions { descending: key.descending, nulls_first: key.nulls_first };
    SortField::new_with_options(column.data_type().clone(), options)
}
