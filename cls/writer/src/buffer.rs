//! The rows that wait for a row group.

use std::collections::VecDeque;

use arrow_array::RecordBatch;

#[derive(Default)]
pub struct RowBuffer {
    /// Each batch with the bytes that its rows take, which is less than it holds on to if it is a
    /// slice: a table that is already in memory must not look like a full buffer.
    batches: VecDeque<(RecordBatch, usize)>,
    rows: usize,
    bytes: usize,
}

impl RowBuffer {
    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn push(&mut self, batch: RecordBatch) {
        if batch.num_rows() > 0 {
            let sizes = batch
                .columns()
                .iter()
                .map(|array| array.to_data().get_slice_memory_size().unwrap_or(0));
            let bytes = sizes.sum();
            self.rows += batch.num_rows();
            self.bytes += bytes;
            self.batches.push_back((batch, bytes));
        }
    }

    pub fn first(&self, mut rows: usize) -> impl Iterator<Item = RecordBatch> {
        self.batches.iter().map_while(move |(batch, _)| {
            let taken = rows.min(batch.num_rows());
            rows -= taken;
            (taken > 0).then(|| batch.slice(0, taken))
        })
    }

    pub fn discard(&mut self, mut rows: usize) {
        self.rows -= rows;
        while rows > 0 {
            let (batch, bytes) = self.batches.pop_front().expect("the rows were buffered");
            let taken = rows.min(batch.num_rows());
            let freed = bytes * taken / batch.num_rows();
            self.bytes -= freed;
            rows -= taken;
            if taken < batch.num_rows() {
                self.batches
                    .push_front((batch.slice(taken, batch.num_rows() - taken), bytes - freed));
            }
        }
    }
}
