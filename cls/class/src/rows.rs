//! The methods on row objects. Their logic is in the `offload-rows` crate.

use std::time::{SystemTime, UNIX_EPOCH};

use offload_rows::{Error, Object};

use crate::osd::{Context, Errno};

pub fn write(context: &Context, request: &[u8]) -> Result<(), Errno> {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    offload_rows::write(&mut StoredObject(context), request, now.as_millis() as u64)
        .map_err(to_errno)
}

pub fn lookup(context: &Context, request: &[u8]) -> Result<(), Errno> {
    context.output(&offload_rows::lookup(&mut StoredObject(context), request).map_err(to_errno)?)
}

struct StoredObject<'a>(&'a Context);

impl Object for StoredObject<'_> {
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
