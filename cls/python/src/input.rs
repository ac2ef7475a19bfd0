//! A Python function `read(offset, length)` as the kernel's input.

use std::ops::Range;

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
    let mut input = PythonInput { read, raised: None };
    let outcome = py.detach(|| guarded(|| work(&mut input)));
    input.raised.map_or(outcome, Err)
}

struct PythonInput {
    read: Py<PyAny>,
    /// Raised again as it is, in place of the kernel's account of it.
    raised: Option<PyErr>,
}

impl Input for PythonInput {
    fn read(&mut self, range: Range<u64>) -> offload_kernel::Result<Bytes> {
        let bytes = Python::attach(|py| {
            let bytes = self.read.call1(py, (range.start, range.end - range.start))?;
            Ok(bytes.extract::<PyBackedBytes>(py)?)
        });
        bytes.map(Bytes::from_owner).map_err(|error| {
            self.raised = Some(error);
            Error::ShortInput
        })
    }
}
