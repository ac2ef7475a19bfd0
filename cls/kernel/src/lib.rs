//! Scans one Parquet row group from byte ranges. The same code runs in the client and in an OSD's
//! workers; only the [`Input`] differs.

mod chunks;
mod columns;
mod conform;
mod decode;
mod error;
mod filter;
pub mod footer;
mod hybrid;
pub mod ipc;
mod scan;
pub mod seal;
mod statistics;
mod thin;
mod values;

pub use chunks::Input;
pub use decode::map_leaves;
pub use error::{Error, Result};
pub use scan::Scan;
