//! The messages between the client, the object class and its workers.

pub mod channel;

#[allow(clippy::all)]
mod schemas {
    include!(concat!(env!("OUT_DIR"), "/schemas.rs"));
}

use planus::ReadAsRoot;
pub use schemas::rows;
pub use schemas::scan::*;

/// A worker answers only requests of its own version.
pub const VERSION: u16 = 1;

pub const MAX_REQUEST_BYTES: usize = 16 << 20;
/// How much of an object one call may read.
pub const MAX_READ_BYTES: usize = 64 << 20;
pub const MAX_REPLY_BYTES: usize = 64 << 20;

/// Arrow buffers in a reply keep the alignment that Arrow prefers.
const PAYLOAD_ALIGNMENT: usize = 64;

impl Request {
    pub fn encode(&self) -> Vec<u8> {
        planus::Builder::new().finish(self, None).to_vec()
    }

    pub fn version_of(bytes: &[u8]) -> planus::Result<u16> {
        VersionedRef::read_as_root(bytes)?.version()
    }

    pub fn decode(bytes: &[u8]) -> planus::Result<Self> {
        RequestRef::read_as_root(bytes)?.try_into()
    }
}

impl Reply {
    pub fn new(status: Status, message: impl Into<String>) -> Self {
        let message = message.into();
        Self { version: VERSION, status, message, next_row: 0, cpu_micros: 0, unpacked_bytes: 0 }
    }

    /// The bytes that go before the reply's payload.
    pub fn encode(&self) -> Vec<u8> {
        let mut builder = planus::Builder::new();
        let table = builder.finish(self, None);
        let mut header = (table.len() as u32).to_le_bytes().to_vec();
        header.extend_from_slice(table);
        header.resize(header.len().next_multiple_of(PAYLOAD_ALIGNMENT), 0);
        header
    }

    /// The reply and the offset of its payload; `None` if these bytes are no reply.
    pub fn decode(bytes: &[u8]) -> Option<(Self, usize)> {
        let (length, rest) = bytes.split_first_chunk()?;
        let length = u32::from_le_bytes(*length) as usize;
        let reply = ReplyRef::read_as_root(rest.get(..length)?).ok()?.try_into().ok()?;
        Some((reply, (4 + length).next_multiple_of(PAYLOAD_ALIGNMENT)))
    }
}
