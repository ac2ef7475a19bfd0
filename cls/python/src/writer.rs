//! The aligned writer, for Python to feed and to store the bytes of.

use std::sync::Mutex;

use bytes::Bytes;
use offload_kernel::{Error, Result};
use offload_writer::Options;
use parquet::file::metadata::ParquetMetaDataReader;
use pyo3::prelude::*;

use crate::arrow::import_batch;
use crate::guarded;

#[pyclass(frozen)]
pub struct AlignedWriter(Mutex<offload_writer::AlignedWriter>);

#[pymethods]
impl AlignedWriter {
    #[new]
    #[pyo3(signature = (template, *, object_size, codec, level = None, bloom_leaves = Vec::new(), max_rows = None))]
    fn new(
        template: &[u8],
        object_size: u64,
        codec: &str,
        level: Option<i32>,
        bloom_leaves: Vec<usize>,
        max_rows: Option<usize>,
    ) -> PyResult<Self> {
        guarded(|| {
            if object_size == 0 {
                return Err(Error::invalid("the object size is zero"));
            }
            let template =
                ParquetMetaDataReader::new().parse_and_finish(&Bytes::copy_from_slice(template))?;
            let schema = template.file_metadata().schema_descr_ptr();
            let footer_entries = template.file_metadata().key_value_metadata().cloned();
            let compression = Options::parse_codec(codec, level)?;
            let options = Options {
                schema,
                footer_entries,
                object_size,
                compression,
                bloom_leaves,
                max_rows,
            };
            Ok(Self(Mutex::new(offload_writer::AlignedWriter::new(options))))
        })
    }

    fn push(&self, py: Python, batch: &Bound<PyAny>) -> PyResult<()> {
        let batch = import_batch(batch)?;
        self.with(py, |writer| {
            writer.push(batch);
            Ok(())
        })
    }

    fn next_row_group(&self, py: Python, flush: bool) -> PyResult<Option<Vec<u8>>> {
        self.with(py, |writer| writer.next_row_group(flush))
    }

    fn finish_file(&self, py: Python) -> PyResult<Vec<u8>> {
        self.with(py, |writer| writer.finish_file())
    }
}

impl AlignedWriter {
    fn with<T: Send>(
        &self,
        py: Python,
        work: impl FnOnce(&mut offload_writer::AlignedWriter) -> Result<T> + Send,
    ) -> PyResult<T> {
        py.detach(|| guarded(|| work(&mut *self.0.lock()?)))
    }
}
