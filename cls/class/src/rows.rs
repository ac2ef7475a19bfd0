//! The methods on row objects. Their logic is in the `offload-rows` crate.

use std::time::{SystemTime, UNIX_EPOCH};

use offload_rows::{Error, Object};

use crate::osd::{Call, Errno};

pub fn write(call: &Call, request: &[u8]) -> Result<(), Errno> {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    offload_rows::write(&mut Called(call), request, now.as_millis() as u64).map_err(to_errno)
}

pub fn lookup(call: &Call, request: &[u8]) -> Result<(), Errno> {
    call.output(&offload_rows::lookup(&mut Called(call), request).map_err(to_errno)?)
}

struct Called<'a>(&'a Call);

impl Object for Called<'_> {
    fn read(&self, offset: usize, destination: &mut [u8]) -> Result<usize, Error> {
        self.0.read(offset as u32, destination).map_err(from_errno)
    }

    fn write(&mut self, offset: usize, data: &[u8]) -> Result<(), Error> {
        self.0.write(offset as u32, data).map_err(from_errno)
    }

    fn remove(&mut self) -> Result<(), Error> {
        self.0.remove().map_err(from_errno)
    }
}

fn from_errno(Errno(errno): Errno) -> Error {
    Error::Store(errno)
}

fn to_errno(error: Error) -> Errno {
    Errno(match error {
        Error::Refused(refusal) => refusal as i32,
        Error::Store(errno) => errno,
    })
}
