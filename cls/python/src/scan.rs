//! The scan of one row group: as a request for an OSD, or run here.

use std::sync::{Arc, Mutex};

use offload_kernel::Scan;
use offload_protocol::{self as protocol, Chunk, Request};
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use roaring::RoaringBitmap;

use crate::arrow::Exported;
use crate::input::with_input;
use crate::plan::Shared;
use crate::request::variant;
use crate::{NativeError, guarded};

#[pyclass(frozen)]
#[derive(Clone)]
pub struct RowGroupScan {
    pub shared: Arc<Shared>,
    /// Their offsets count from the start of the file.
    pub chunks: Vec<Chunk>,
    pub deleted: Vec<u8>,
    #[pyo3(get)]
    pub index: usize,
    #[pyo3(get)]
    pub first_row: u64,
    #[pyo3(get)]
    pub row_count: u64,
    #[pyo3(get)]
    pub start: u64,
    #[pyo3(get)]
    pub end: u64,
    #[pyo3(get)]
    pub live_rows: u64,
    #[pyo3(get)]
    pub likely_matches: f64,
    #[pyo3(get)]
    pub stored_bytes: u64,
    #[pyo3(get)]
    pub output_stored_bytes: u64,
    #[pyo3(get)]
    pub output_decoded_bytes: u64,
}

#[pymethods]
impl RowGroupScan {
    #[getter]
    fn residual(&self, py: Python) -> Py<PyAny> {
        self.shared.residual.clone_ref(py)
    }

    #[getter]
    fn request_bytes(&self) -> usize {
        self.shared.request_bytes + size_of_val(&self.chunks[..]) + self.deleted.len()
    }

    fn without(&self, rows: Vec<(u32, u32)>) -> PyResult<Self> {
        guarded(|| {
            let mut dead = match &self.deleted[..] {
                [] => RoaringBitmap::new(),
                bytes => RoaringBitmap::deserialize_from(bytes)?,
            };
            for (start, end) in rows {
                dead.insert_range(start..end);
            }
            let mut deleted = Vec::new();
            dead.optimize();
            dead.serialize_into(&mut deleted)?;
            let live_rows = self.row_count.saturating_sub(dead.len());
            let likely_matches = self.likely_matches.min(live_rows as f64);
            Ok(Self { deleted, live_rows, likely_matches, ..self.clone() })
        })
    }

    #[pyo3(signature = (shift, first_row, limit, max_reply_bytes, compression, only_count = false))]
    #[allow(clippy::too_many_arguments)]
    fn encode<'py>(
        &self,
        py: Python<'py>,
        shift: i64,
        first_row: u64,
        limit: Option<u64>,
        max_reply_bytes: u32,
        compression: &str,
        only_count: bool,
    ) -> PyResult<Bound<'py, PyBytes>> {
        let compression = variant(compression)?;
        let mut request =
            Request { first_row, limit, max_reply_bytes, compression, ..self.request() };
        if only_count {
            request.projection.output_count = 0;
        }
        for chunk in &mut request.chunks {
            chunk.offset = chunk.offset.saturating_add_signed(shift);
        }
        Ok(PyBytes::new(py, &request.encode()))
    }

    #[pyo3(signature = (read, *, first_row, end_row, limit))]
    fn run(
        &self,
        py: Python,
        read: Py<PyAny>,
        first_row: u64,
        end_row: u64,
        limit: Option<u64>,
    ) -> PyResult<LocalScan> {
        let request = Request { first_row, end_row, limit, ..self.request() };
        let scan = with_input(py, read, |input| Scan::start(&request, input))?;
        Ok(LocalScan(Mutex::new(scan)))
    }
}

impl RowGroupScan {
    fn request(&self) -> Request {
        let (chunks, deleted) = (self.chunks.clone(), self.deleted.clone());
        Request { chunks, deleted, end_row: self.row_count, ..self.shared.request.clone() }
    }
}

#[pyclass(frozen)]
pub struct LocalScan(Mutex<Scan>);

#[pymethods]
impl LocalScan {
    fn __iter__(this: PyRef<Self>) -> PyRef<Self> {
        this
    }

    fn __next__(&self, py: Python) -> PyResult<Option<Exported>> {
        py.detach(|| guarded(|| Ok(self.0.lock()?.next_batch()?.map(Exported))))
    }
}

#[pyclass(frozen, get_all)]
pub struct Reply {
    version: u16,
    status: String,
    message: String,
    next_row: u64,
    cpu_micros: u64,
    unpacked_bytes: u32,
    payload_offset: usize,
    features: Vec<String>,
}

#[pymethods]
impl Reply {
    #[new]
    fn new(bytes: &[u8]) -> PyResult<Self> {
        let (reply, payload_offset) = protocol::Reply::decode(bytes)
            .ok_or_else(|| NativeError::new_err("the reply is malformed"))?;
        let protocol::Reply {
            version,
            status,
            message,
            next_row,
            cpu_micros,
            unpacked_bytes,
            features,
        } = reply;
        Ok(Self {
            version,
            status: format!("{status:?}"),
            message,
            next_row,
            cpu_micros,
            unpacked_bytes,
            payload_offset,
            features: features.unwrap_or_default(),
        })
    }
}
