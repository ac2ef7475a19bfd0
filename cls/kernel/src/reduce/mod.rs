//! Reductions, which make a row group's answer smaller than its matching rows.

mod aggregate;
mod compute;
mod groups;
mod measures;
mod merge;
mod top;

pub use aggregate::Aggregator;
pub use compute::Computer;
pub use merge::{aggregate_rows, top_rows};
pub use top::first_rows;

/// Small enough for the processor's cache.
pub const BATCH_ROWS: usize = 4 << 10;
