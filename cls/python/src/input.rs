//! A Python function `read(offset, length)` as the kernel's input. In a server's worker it also
//! has the method `unpacked(chunks)`.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use offload_kernel::{Error, Input};
use offload_protocol::Chunk;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::{guarded, server};

/// Run `work` without the GIL, which is taken again for each read.
pub fn with_input<T: Send>(
    py: Python,
    read: Py<PyAny>,
    work: impl FnOnce(&mut dyn Input) -> offload_kernel::Result<T> + Send,
) -> PyResult<T> {
    let unpacked = read.bind(py).getattr_opt("unpacked")?.map(|method| Arc::new(method.unbind()));
    py.detach(|| guarded(|| work(&mut PythonInput(Arc::new(read), unpacked))))
}

#[derive(Clone)]
struct PythonInput(Arc<Py<PyAny>>, Option<Arc<Py<PyAny>>>);

impl Input for PythonInput {
    fn read(&mut self, range: Range<u64>) -> offload_kernel::Result<Bytes> {
        let bytes = Python::attach(|py| -> PyResult<_> {
            let bytes = self.0.call1(py, (range.start, range.end - range.start))?;
            Ok(bytes.extract::<PyBackedBytes>(py)?)
        });
        bytes.map(Bytes::from_owner).map_err(|raised| Error::Input(Box::new(raised)))
    }

    fn for_later(&self) -> Option<Box<dyn Input + Send>> {
        Some(Box::new(self.clone()))
    }

    fn unpacked(&mut self, chunks: &[Chunk]) -> offload_kernel::Result<Vec<Option<Bytes>>> {
        let Some(method) = &self.1 else { return Ok(Vec::new()) };
        let found = Python::attach(|py| -> PyResult<_> {
            let chunks: Vec<_> = chunks.iter().copied().map(server::Chunk).collect();
            let found: Vec<Option<Py<server::Unpacked>>> =
                method.call1(py, (chunks,))?.extract(py)?;
            Ok(found.into_iter().map(|one| Some(one?.get().0.clone())).collect())
        });
        found.map_err(|raised| Error::Input(Box::new(raised)))
    }
}
