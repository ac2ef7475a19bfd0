//! Scans one Parquet row group from byte ranges. The same code runs in the client and in an OSD's
//! workers; only the [`Input`] differs.

mod calendar;
mod cast;
mod chunks;
mod columns;
mod conform;
mod decode;
mod error;
mod filter;
pub mod footer;
mod hybrid;
pub mod indexes;
pub mod ipc;
mod picks;
mod reduce;
mod scan;
pub mod seal;
mod statistics;
mod strings;
mod thin;
mod unzstd;
mod values;

pub use cast::PYARROW_CAST;
pub use chunks::Input;
pub use decode::map_leaves;
pub use error::{Error, Result};
pub use filter::Predicate;
pub use filter::{bloom_filter, check_pattern};
pub use scan::Scan;
