//! The scan of one row group: as a request for an OSD, or run here.

use std::sync::Mutex;

use offload_kernel::Scan;
use offload_protocol::{self as protocol, Chunk, Request};
use pyo3::prelude::*;
use roaring::RoaringBitmap;

use crate::arrow::Exported;
use crate::expression::Expression;
use crate::footer::Footer;
use crate::input::with_input;
use crate::reduce::Reduction;
use crate::request::{Projection, variant};
use crate::{NativeError, guarded};

#[pyclass(frozen)]
pub struct RowGroupScan {
    /// Chunk offsets count from the start of the file.
    request: Request,
    #[pyo3(get)]
    stored_bytes: u64,
    #[pyo3(get)]
    output_stored_bytes: u64,
    #[pyo3(get)]
    output_decoded_bytes: u64,
}

#[pymethods]
impl RowGroupScan {
    #[new]
    #[pyo3(signature = (footer, row_group, projection, conjuncts, deleted, reduction = None))]
    fn new(
        footer: &Footer,
        row_group: usize,
        projection: &Projection,
        conjuncts: Vec<PyRef<Expression>>,
        deleted: &[u8],
        reduction: Option<&Reduction>,
    ) -> PyResult<Self> {
        let conjuncts = conjuncts.iter().map(|filter| filter.0.clone()).collect();
        guarded(|| {
            let mut request = Request {
                projection: Box::new(projection.wire.clone()),
                end_row: footer.parsed.metadata.row_group(row_group).num_rows().try_into()?,
                deleted: deleted.to_vec(),
                ..Request::default()
            };
            reduction.inspect(|reduction| reduction.apply(&mut request));
            let output = footer.parsed.chunks(row_group, &projection.roots, &request)?;
            request.conjuncts = conjuncts;
            request.chunks = footer.parsed.chunks(row_group, &projection.roots, &request)?;
            let total = |chunks: &[Chunk], size: fn(&Chunk) -> u64| {
                chunks.iter().map(size).fold(0, u64::saturating_add)
            };
            Ok(Self {
                stored_bytes: total(&request.chunks, |chunk| chunk.length),
                output_stored_bytes: total(&output, |chunk| chunk.length),
                output_decoded_bytes: total(&output, |chunk| chunk.decoded_bytes),
                request,
            })
        })
    }

    fn without(&self, rows: Vec<(u32, u32)>) -> PyResult<(Self, u64)> {
        guarded(|| {
            let mut dead = match &self.request.deleted[..] {
                [] => RoaringBitmap::new(),
                bytes => RoaringBitmap::deserialize_from(bytes)?,
            };
            for (start, end) in rows {
                dead.insert_range(start..end);
            }
            let mut request = Request { deleted: Vec::new(), ..self.request.clone() };
            dead.optimize();
            dead.serialize_into(&mut request.deleted)?;
            Ok((Self { request, ..*self }, dead.len()))
        })
    }

    fn counting(&self) -> Self {
        let mut request = self.request.clone();
        request.projection.output_count = 0;
        Self { request, ..*self }
    }

    #[pyo3(signature = (*, shift, first_row, limit, max_reply_bytes, compression))]
    fn encode(
        &self,
        shift: i64,
        first_row: u64,
        limit: Option<u64>,
        max_reply_bytes: u32,
        compression: &str,
    ) -> PyResult<Vec<u8>> {
        let compression = variant(compression)?;
        let mut request =
            Request { first_row, limit, max_reply_bytes, compression, ..self.request.clone() };
        for chunk in &mut request.chunks {
            chunk.offset = chunk.offset.saturating_add_signed(shift);
        }
        Ok(request.encode())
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
        let request = Request { first_row, end_row, limit, ..self.request.clone() };
        let scan = with_input(py, read, |input| Scan::start(&request, input))?;
        Ok(LocalScan(Mutex::new(scan)))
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
