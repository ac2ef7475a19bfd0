//! A Python function `read(offset, length)` as the kernel's input.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use offload_kernel::{Error, Input};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::guarded;

/// Run `work` without the GIL, which is taken again for each read.
pub fn with_input<T: Send>(
    py: Python,
    read: Py<PyAny>,
    work: impl FnOnce(&mut dyn Input) -> offload_kernel::Result<T> + Send,
) -> PyResult<T> {
    py.detach(|| guarded(|| work(&mut PythonInput(Arc::new(read)))))
}

#[derive(Clone)]
struct PythonInput(Arc<Py<PyAny>>);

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
}
