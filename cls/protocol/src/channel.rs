//! How the class talks to a worker: small messages on a socket, bulk bytes in shared memory.
//!
//! The class parses nothing that a client sent. It passes the request on, reads the parts of the
//! object that the worker asks for, and returns the worker's reply. So this file is all that the
//! two must agree on, and a new worker can serve under a class that is already loaded.

use std::io::{self, Read, Write};
use std::ops::Range;

use crate::{MAX_READ_BYTES, MAX_REPLY_BYTES, MAX_REQUEST_BYTES};

/// The worker's first argument. It changes with anything in this file.
pub const CHANNEL_VERSION: &str = "1";

pub const REQUEST_AREA: Range<usize> = 0..MAX_REQUEST_BYTES;
/// Each read is appended after the last one of the same call.
pub const READ_AREA: Range<usize> = REQUEST_AREA.end..REQUEST_AREA.end + MAX_READ_BYTES;
pub const REPLY_AREA: Range<usize> = READ_AREA.end..READ_AREA.end + MAX_REPLY_BYTES;
pub const SHARED_BYTES: usize = REPLY_AREA.end;

#[derive(Debug)]
pub enum Message {
    /// To the worker: a request is in place.
    Request { length: u32 },
    /// To the class: read this part of the object.
    Read { offset: u32, length: u32 },
    /// To the worker: this much was read, which is less where the object ends.
    Filled { length: u32 },
    /// To the class: the reply is in place.
    Reply { length: u32 },
}

impl Message {
    pub fn send(self, socket: &mut impl Write) -> io::Result<()> {
        let words = match self {
            Self::Request { length } => [0, length, 0],
            Self::Read { offset, length } => [1, length, offset],
            Self::Filled { length } => [2, length, 0],
            Self::Reply { length } => [3, length, 0],
        };
        socket.write_all(words.map(u32::to_le_bytes).as_flattened())
    }

    pub fn receive(socket: &mut impl Read) -> io::Result<Self> {
        let mut words = [[0; 4]; 3];
        socket.read_exact(words.as_flattened_mut())?;
        match words.map(u32::from_le_bytes) {
            [0, length, _] => Ok(Self::Request { length }),
            [1, length, offset] => Ok(Self::Read { offset, length }),
            [2, length, _] => Ok(Self::Filled { length }),
            [3, length, _] => Ok(Self::Reply { length }),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }
}
