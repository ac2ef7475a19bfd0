//! Row objects, as rows.fbs lays them out. This runs in the OSD's process, so it trusts neither
//! requests nor stored bytes, and bounds its memory, its depth and its work.
#![forbid(unsafe_code)]

pub mod flex;
mod graves;
pub mod layout;
mod methods;
mod pages;
mod slots;

pub use methods::{lookup, write};
pub use offload_protocol::rows::Refusal;

/// Of the stored format, and of the requests.
pub const VERSION: u16 = 2;
/// Objects from this version on are read.
const OLDEST_VERSION: u16 = 1;

pub const MAX_OBJECT_BYTES: usize = 8 << 20;
/// A row's key and values together.
pub const MAX_ROW_BYTES: usize = 1 << 20;
/// Room for the largest patch with its base row.
pub const MAX_WRITE_BYTES: usize = 3 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Error {
    Refused(Refusal),
    /// A positive error number from the object store.
    Store(i32),
}

/// ENOENT.
const NO_SUCH_OBJECT: Error = Error::Store(2);

pub type Result<T> = std::result::Result<T, Error>;

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

/// One RADOS object during one call. Reads do not see the call's own changes.
pub trait Object {
    /// Fill `destination` from `offset` on, and return how much the object had.
    fn read(&self, offset: usize, destination: &mut [u8]) -> Result<usize>;
    fn write(&mut self, offset: usize, data: &[u8]) -> Result<()>;
    /// Later writes of the same call make the object anew: the only way to shrink one.
    fn remove(&mut self) -> Result<()>;
}

/// The high half chooses a key's object, and the low half its place in the index.
pub fn hash_key(key: &[u8]) -> u64 {
    twox_hash::XxHash3_64::oneshot(key)
}

pub fn object_of(key: &[u8], objects: u32) -> u32 {
    (hash_key(key) >> 32) as u32 % objects.max(1)
}
