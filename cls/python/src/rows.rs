//! Requests to row objects, and what their replies hold.

use std::ops::Range;

use bytes::Bytes;
use offload_kernel::{Error, Input};
use offload_pending::{Layout, RowEncoder, decode_rows, keys, select};
use offload_protocol::rows as wire;
use offload_rows::flex::{self, Value};
use offload_rows::{MAX_ROW_BYTES, VERSION, hash_key, object_of};
use planus::{Builder, ReadAsRoot};
use pyo3::create_exception;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyBytes;

use crate::arrow::{Exported, import_batch};
use crate::expression::Expression;
use crate::{NativeError, guarded};

create_exception!(_native, RowTooLargeError, NativeError);

/// A `Put` ends before the row that would take it past this, which keeps each call short.
const PUT_BYTES: usize = 512 << 10;
const RECORD_OVERHEAD_BYTES: usize = 40;

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("RowTooLargeError", module.py().get_type::<RowTooLargeError>())?;
    module.add("MAX_ROW_BYTES", MAX_ROW_BYTES)?;
    module.add("MAX_ROW_OBJECT_BYTES", offload_rows::MAX_OBJECT_BYTES)?;
    module.add_function(wrap_pyfunction!(row_refusal, module)?)?;
    module.add_class::<RowLayout>()?;
    module.add_class::<RowWrite>()?;
    module.add_class::<FoundRow>()?;
    module.add_class::<SelectedRows>()
}

#[pyfunction]
fn row_refusal(errno: u16) -> Option<String> {
    wire::Refusal::try_from(errno).ok().map(|refusal| format!("{refusal:?}"))
}

#[pyclass(frozen)]
struct RowLayout {
    schema: Vec<u8>,
    layout: Layout,
}

#[pymethods]
impl RowLayout {
    #[new]
    fn new(schema: Vec<u8>) -> PyResult<Self> {
        Ok(Self { layout: guarded(|| Layout::decode(&schema))?, schema })
    }

    fn encode_row(&self, batch: &Bound<PyAny>) -> PyResult<Vec<u8>> {
        let batch = import_batch(batch)?;
        guarded(|| Ok(RowEncoder::new(&self.layout, &batch)?.encode(0).to_vec()))
    }

    fn decode_row(&self, values: &[u8]) -> PyResult<Exported> {
        guarded(|| {
            let row = flex::verified(values).ok_or(Error::invalid("a row object is damaged"))?;
            Ok(Exported(decode_rows(&self.layout, &[Value::Map(row)])?))
        })
    }

    fn encode_key(&self, batch: &Bound<PyAny>, objects: u32) -> PyResult<(u32, Vec<u8>)> {
        let batch = import_batch(batch)?;
        let key = guarded(|| Ok(keys::encode(&self.layout, &batch)?.swap_remove(0)))?;
        Ok((object_of(&key, objects), key))
    }

    fn decode_keys(&self, keys: &[u8]) -> PyResult<Exported> {
        guarded(|| Ok(Exported(keys::decode_all(&self.layout, keys)?)))
    }

    fn hash_keys(&self, py: Python, batch: &Bound<PyAny>) -> PyResult<Vec<u8>> {
        let batch = import_batch(batch)?;
        let keys = py.detach(|| guarded(|| keys::encode(&self.layout, &batch)))?;
        Ok(keys.iter().flat_map(|key| hash_key(key).to_ne_bytes()).collect())
    }

    fn selection(&self, flushed: u64, tested: Vec<Vec<u32>>, filter: &Expression) -> Vec<u8> {
        select::encode_request(&wire::Selection {
            version: VERSION,
            flushed,
            schema: self.schema.clone(),
            tested: tested.into_iter().map(|path| wire::Tested { path }).collect(),
            filter: Box::new(filter.0.clone()),
        })
    }
}

#[pyclass(frozen)]
struct RowWrite(wire::Operation);

#[pymethods]
impl RowWrite {
    #[staticmethod]
    fn create() -> Self {
        Self(wire::Operation::Create(Box::default()))
    }

    #[staticmethod]
    fn close() -> Self {
        Self(wire::Operation::Close(Box::default()))
    }

    #[staticmethod]
    fn advance(open: u64) -> Self {
        Self(wire::Operation::Advance(Box::new(wire::Advance { open })))
    }

    #[staticmethod]
    fn trim(through: u64) -> Self {
        Self(wire::Operation::Trim(Box::new(wire::Trim { through })))
    }

    #[staticmethod]
    fn patch(key: &[u8], changes: &[u8], base: Option<&[u8]>, flushed: u64) -> PyResult<Self> {
        check_size(0, key.len() + changes.len().max(base.map_or(0, <[u8]>::len)))?;
        let (key, changes, base) = (key.to_vec(), changes.to_vec(), base.map(<[u8]>::to_vec));
        Ok(Self(wire::Operation::Patch(Box::new(wire::Patch { key, changes, base, flushed }))))
    }

    #[staticmethod]
    fn puts(
        py: Python,
        batches: Vec<Bound<PyAny>>,
        key: &RowLayout,
        columns: Option<&RowLayout>,
        objects: u32,
    ) -> PyResult<Vec<Vec<Self>>> {
        let batches = batches.iter().map(import_batch).collect::<PyResult<Vec<_>>>()?;
        let records = py.detach(|| {
            guarded(|| {
                let mut records = Vec::new();
                for batch in &batches {
                    let encoder = columns.map(|columns| RowEncoder::new(&columns.layout, batch));
                    let mut encoder = encoder.transpose()?;
                    for (row, key) in keys::encode(&key.layout, batch)?.into_iter().enumerate() {
                        let values = encoder.as_mut().map(|encoder| encoder.encode(row).to_vec());
                        let (tombstone, values) = (values.is_none(), values.unwrap_or_default());
                        records.push(wire::Record { key, epoch: 0, tombstone, values });
                    }
                }
                Ok(records)
            })
        })?;
        let mut puts = vec![Vec::<(usize, Vec<wire::Record>)>::new(); objects as usize];
        for (row, record) in records.into_iter().enumerate() {
            check_size(row, record.key.len() + record.values.len())?;
            let bytes = record.key.len() + record.values.len() + RECORD_OVERHEAD_BYTES;
            let own = &mut puts[object_of(&record.key, objects) as usize];
            match own.last_mut().filter(|(size, _)| size + bytes <= PUT_BYTES) {
                Some((size, records)) => {
                    *size += bytes;
                    records.push(record);
                }
                None => own.push((bytes, vec![record])),
            }
        }
        let put = |(_, records)| Self(wire::Operation::Put(Box::new(wire::Put { records })));
        Ok(puts.into_iter().map(|own| own.into_iter().map(put).collect()).collect())
    }

    fn encode(&self, deadline_millis: u64) -> Vec<u8> {
        let mut builder = Builder::new();
        let write = wire::Write::create(&mut builder, VERSION, deadline_millis, &self.0);
        builder.finish(write, None).to_vec()
    }
}

fn check_size(row: usize, bytes: usize) -> PyResult<()> {
    if bytes > MAX_ROW_BYTES { Err(RowTooLargeError::new_err((row, bytes))) } else { Ok(()) }
}

#[pyclass(frozen, get_all)]
struct FoundRow {
    open: u64,
    written_seconds: u64,
    records: u32,
    size_bytes: u32,
    epoch: u64,
    values: Option<Py<PyBytes>>,
}

#[pymethods]
impl FoundRow {
    #[staticmethod]
    fn request(key: &[u8]) -> Vec<u8> {
        let mut builder = Builder::new();
        let lookup = wire::Lookup::create(&mut builder, VERSION, key);
        builder.finish(lookup, None).to_vec()
    }

    #[new]
    fn new(py: Python, reply: &[u8]) -> PyResult<Self> {
        let found = guarded(|| Ok(wire::Found::try_from(wire::FoundRef::read_as_root(reply)?)?))?;
        let wire::Header { open, written_seconds, records, end, .. } = *found.header;
        let epoch = found.record.as_ref().map_or(0, |record| record.epoch);
        let row = found.record.filter(|record| !record.tombstone);
        let values = row.map(|record| PyBytes::new(py, &record.values).unbind());
        Ok(Self { open, written_seconds, records, size_bytes: end, epoch, values })
    }
}

#[pyclass(frozen, get_all)]
struct SelectedRows {
    trimmed: u64,
    size_bytes: u32,
    key_count: u32,
    keys: Py<PyBytes>,
    rows: Py<PyBytes>,
}

#[pymethods]
impl SelectedRows {
    #[new]
    fn new(py: Python, payload: &[u8]) -> PyResult<Self> {
        guarded(|| {
            let selected = wire::SelectedRef::read_as_root(payload)?;
            Ok(Self {
                trimmed: selected.header()?.trimmed()?,
                size_bytes: selected.header()?.end()?,
                key_count: selected.key_count()?,
                keys: PyBytes::new(py, selected.keys()?).unbind(),
                rows: PyBytes::new(py, selected.rows()?).unbind(),
            })
        })
    }

    #[staticmethod]
    fn from_object(py: Python, request: &[u8], object: PyBackedBytes) -> PyResult<Self> {
        let mut input = WholeObject(Bytes::from_owner(object));
        Self::new(py, &py.detach(|| guarded(|| select::run(request, &mut input)))?)
    }
}

struct WholeObject(Bytes);

impl Input for WholeObject {
    fn read(&mut self, range: Range<u64>) -> offload_kernel::Result<Bytes> {
        Ok(self.0.slice(range.start as usize..self.0.len().min(range.end as usize)))
    }
}
