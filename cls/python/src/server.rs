//! What the scan server's workers need: confinement, and the chunks of the server's cache.

use std::fs::File;
use std::mem::ManuallyDrop;
use std::os::fd::{FromRawFd, RawFd};

use bytes::Bytes;
use memmap2::MmapOptions;
use offload_protocol as protocol;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::guarded;

/// Beyond an OSD's worker: to use descriptors that the server passes, and what Python itself needs.
const MORE_CALLS: &[i64] = &[
    libc::SYS_getpid,
    libc::SYS_gettid,
    libc::SYS_mprotect,
    libc::SYS_recvmsg,
    libc::SYS_sched_yield,
    libc::SYS_write,
];

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(confine, module)?)?;
    module.add_class::<Chunk>()?;
    module.add_class::<Unpacked>()
}

#[pyfunction]
fn confine(memory_mb: u64) -> PyResult<()> {
    Ok(offload_confine::restrict(memory_mb, 0, MORE_CALLS)?)
}

#[pyclass(frozen)]
pub struct Chunk(pub protocol::Chunk);

#[pymethods]
impl Chunk {
    #[getter]
    fn offset(&self) -> u64 {
        self.0.offset
    }

    #[getter]
    fn length(&self) -> u64 {
        self.0.length
    }

    fn unpack(&self, stored: PyBackedBytes, descriptor: RawFd, max_bytes: u64) -> PyResult<u64> {
        // SAFETY: the caller keeps the descriptor open, and it is not closed here.
        let file = ManuallyDrop::new(unsafe { File::from_raw_fd(descriptor) });
        guarded(|| offload_kernel::unpack(&self.0, Bytes::from_owner(stored), &*file, max_bytes))
    }
}

#[pyclass(frozen)]
pub struct Unpacked(pub Bytes);

#[pymethods]
impl Unpacked {
    #[new]
    fn new(descriptor: RawFd, size: usize) -> PyResult<Self> {
        // SAFETY: the server has sealed the file, so it can neither change nor shrink.
        let mapped = unsafe { MmapOptions::new().len(size).map_copy_read_only(descriptor)? };
        Ok(Self(Bytes::from_owner(mapped)))
    }
}
