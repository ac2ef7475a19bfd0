//! The worker's end of the channel to the class.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;

use bytes::Bytes;
use memmap2::MmapRaw;
use offload_kernel::{Error, Input, Result};
use offload_protocol::channel::{Message, READ_AREA, REPLY_AREA, REQUEST_AREA};

pub struct Link {
    socket: UnixStream,
    shared: &'static MmapRaw,
    /// Where the class will put the next read.
    filled: usize,
}

impl Link {
    pub fn attach() -> io::Result<Self> {
        let socket = io::stdin().as_fd().try_clone_to_owned()?.into();
        let shared = Box::leak(Box::new(MmapRaw::map_raw(io::stdout().as_raw_fd())?));
        Ok(Self { socket, shared, filled: READ_AREA.start })
    }

    pub fn next_request(&mut self) -> io::Result<Bytes> {
        let Message::Request { length } = Message::receive(&mut self.socket)? else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        self.filled = READ_AREA.start;
        Ok(self.view(REQUEST_AREA.start, length as usize))
    }

    pub fn reply(&mut self, header: &[u8], payload: &[u8]) -> io::Result<()> {
        let length = header.len() + payload.len();
        assert!(REPLY_AREA.start + length <= self.shared.len());
        // SAFETY: in bounds as just checked; no view covers the reply area, and the class leaves
        // it alone until the message below.
        let area = unsafe {
            std::slice::from_raw_parts_mut(self.shared.as_mut_ptr().add(REPLY_AREA.start), length)
        };
        area[..header.len()].copy_from_slice(header);
        area[header.len()..].copy_from_slice(payload);
        Message::Reply { length: length as u32 }.send(&mut self.socket)
    }

    fn view(&self, start: usize, length: usize) -> Bytes {
        assert!(start + length <= READ_AREA.end.min(self.shared.len()));
        // SAFETY: in bounds of a mapping that is never dropped. The class overwrites these bytes
        // only for the next request, and nothing made from them outlives this one.
        Bytes::from_static(unsafe {
            std::slice::from_raw_parts(self.shared.as_ptr().add(start), length)
        })
    }
}

impl Input for Link {
    fn read(&mut self, range: Range<u64>) -> Result<Bytes> {
        if range.end > i32::MAX as u64
            || range.end - range.start > (READ_AREA.end - self.filled) as u64
        {
            return Err(Error::TooLarge("the row group"));
        }
        let (offset, length) = (range.start as u32, (range.end - range.start) as u32);
        Message::Read { offset, length }.send(&mut self.socket)?;
        let Message::Filled { length } = Message::receive(&mut self.socket)? else {
            return Err(Error::invalid("the class did not answer a read"));
        };
        let bytes = self.view(self.filled, length as usize);
        self.filled += bytes.len();
        Ok(bytes)
    }
}
