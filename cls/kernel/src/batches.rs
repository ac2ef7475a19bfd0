//! Several columns read in step, in batches that keep a scan within its time.

use std::time::{Duration, Instant};

use arrow_array::ArrayRef;

use crate::Result;
use crate::columns::Stream;

/// Work of unknown cost starts with this many rows. Batches grow by this factor while they take
/// less than `QUICK`, and shrink by it while they take more than `SLOW`.
const FIRST_PACED_ROWS: usize = 1;
const PACE_FACTOR: usize = 8;
const QUICK: Duration = Duration::from_millis(2);
const SLOW: Duration = Duration::from_millis(32);

#[derive(Default)]
pub struct Batches {
    streams: Vec<Stream>,
    batch_rows: usize,
    /// The rows that have yet to be returned.
    pub remaining: usize,
    /// Those of them that are already decoded, and their number.
    decoded: (Vec<ArrayRef>, usize),
    deadline: Option<Instant>,
    /// If set, the size of the next batch.
    paced_rows: Option<usize>,
    returned_at: Option<Instant>,
}

impl Batches {
    pub fn new(streams: Vec<Stream>, batch_rows: usize, rows: usize) -> Self {
        Self { streams, batch_rows, remaining: rows, ..Self::default() }
    }

    /// Set the deadline for [`Self::is_late`]. If the work on one batch `may_be_slow`, batches are
    /// sized by how long the caller takes over them, so that it sees the deadline in time.
    pub fn until(self, deadline: Option<Instant>, may_be_slow: bool) -> Self {
        let paced_rows = (may_be_slow && deadline.is_some()).then_some(FIRST_PACED_ROWS);
        Self { deadline, paced_rows, ..self }
    }

    pub fn is_late(&self) -> bool {
        self.deadline.is_some_and(|deadline| Instant::now() >= deadline)
    }

    /// An array for each column, and their length.
    pub fn next_batch(&mut self) -> Result<Option<(Vec<ArrayRef>, usize)>> {
        if self.remaining == 0 {
            return Ok(None);
        }
        if let (Some(rows), Some(returned_at)) = (&mut self.paced_rows, self.returned_at) {
            match returned_at.elapsed() {
                taken if taken < QUICK => *rows = (*rows * PACE_FACTOR).min(self.batch_rows),
                // A filter of thousands of tests is never quick, however few the rows.
                taken if taken < SLOW / 2 => *rows = (*rows * 2).min(self.batch_rows),
                taken if taken > SLOW => *rows = rows.div_ceil(PACE_FACTOR),
                _ => {}
            }
        }
        let (mut arrays, mut rows) = std::mem::take(&mut self.decoded);
        if rows == 0 {
            rows = self.batch_rows.min(self.remaining);
            arrays = self.streams.iter_mut().map(|one| one.take(rows)).collect::<Result<_>>()?;
        }
        if let Some(wanted) = self.paced_rows.filter(|&wanted| wanted < rows) {
            let part = |start, length| arrays.iter().map(|one| one.slice(start, length)).collect();
            self.decoded = (part(wanted, rows - wanted), rows - wanted);
            (arrays, rows) = (part(0, wanted), wanted);
        }
        self.remaining -= rows;
        self.returned_at = self.paced_rows.map(|_| Instant::now());
        Ok(Some((arrays, rows)))
    }
}
