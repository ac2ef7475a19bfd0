//! The rows of row objects as Arrow. This runs in the client and in workers, never in the OSD.
//!
//! Values describe themselves well enough to be read as any type that theirs may be promoted to:
//! integers and dates are ints, and decimals, times and timestamps are blobs of a scale byte and a
//! little-endian unscaled integer. Structs are maps by label, and a map is a vector of its keys and
//! values in turn.

mod decode;
mod encode;
mod fields;
pub mod keys;
pub mod select;

pub use decode::decode_rows;
pub use encode::RowEncoder;
pub use fields::Layout;

use offload_kernel::Error;

pub fn refused(error: offload_rows::Error) -> Error {
    Error::invalid(match error {
        offload_rows::Error::Refused(offload_rows::Refusal::WrongVersion) => {
            "a row object is from a later release"
        }
        _ => "a row object is damaged",
    })
}

fn damaged() -> Error {
    refused(offload_rows::Refusal::Damaged.into())
}
