//! The aligned writer, for Python to feed and to store the bytes of.

use std::sync::Mutex;

use bytes::Bytes;
use offload_kernel::footer::chunk_range;
use offload_kernel::{Error, Result};
use offload_writer::Options;
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaDataReader};
use parquet::file::statistics::{Statistics, ValueStatistics};
use pyo3::prelude::*;

use crate::arrow::import_batch;
use crate::footer::Footer;
use crate::guarded;
use crate::input::with_input;

/// A value as Parquet stores it.
#[derive(IntoPyObject)]
enum Stored {
    Integer(i64),
    Float(f64),
    Bytes(Vec<u8>),
}

/// Stored bytes, values, nulls and NaNs, then the least and greatest value.
type Chunk = (i64, i64, Option<u64>, Option<u64>, Option<Stored>, Option<Stored>);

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

    fn adopt(&self, py: Python, footer: &Footer) -> PyResult<bool> {
        self.with(py, |writer| Ok(writer.adopt(&footer.parsed)))
    }

    fn copy_row_group(
        &self,
        py: Python,
        footer: &Footer,
        index: usize,
        read: Py<PyAny>,
    ) -> PyResult<Vec<u8>> {
        with_input(py, read, |input| self.0.lock()?.copy_row_group(&footer.parsed, index, input))
    }

    fn row_groups(&self) -> PyResult<Vec<(i64, u64, Vec<Chunk>)>> {
        guarded(|| {
            let writer = self.0.lock()?;
            let groups = writer.row_groups().iter().map(|group| {
                let start = chunk_range(group.column(0)).start;
                (group.num_rows(), start, group.columns().iter().map(described).collect())
            });
            Ok(groups.collect())
        })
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

fn described(chunk: &ColumnChunkMetaData) -> Chunk {
    fn ends<T>(of: &ValueStatistics<T>, stored: fn(&T) -> Stored) -> [Option<Stored>; 2] {
        [of.min_opt().map(stored), of.max_opt().map(stored)]
    }
    let statistics = chunk.statistics();
    let [lower, upper] = match statistics {
        Some(Statistics::Boolean(of)) => ends(of, |&value| Stored::Integer(value.into())),
        Some(Statistics::Int32(of)) => ends(of, |&value| Stored::Integer(value.into())),
        Some(Statistics::Int64(of)) => ends(of, |&value| Stored::Integer(value)),
        Some(Statistics::Float(of)) => ends(of, |&value| Stored::Float(value.into())),
        Some(Statistics::Double(of)) => ends(of, |&value| Stored::Float(value)),
        Some(Statistics::ByteArray(of)) => ends(of, |value| Stored::Bytes(value.data().into())),
        Some(Statistics::FixedLenByteArray(of)) => {
            ends(of, |value| Stored::Bytes(value.data().into()))
        }
        Some(Statistics::Int96(_)) | None => [None, None],
    };
    let nulls = statistics.and_then(Statistics::null_count_opt);
    let nans = statistics.and_then(Statistics::nan_count_opt);
    (chunk.compressed_size(), chunk.num_values(), nulls, nans, lower, upper)
}
