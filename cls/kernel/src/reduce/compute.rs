//! Computed columns: the values of expressions, in place of the columns that they are made from.

use std::sync::Arc;
use std::time::Instant;

use arrow_array::{RecordBatch, RecordBatchOptions};
use arrow_ipc::convert::try_schema_from_ipc_buffer;
use arrow_schema::SchemaRef;
use arrow_select::concat::concat_batches;
use offload_protocol::Computation;

use crate::Result;
use crate::batches::Batches;
use crate::conform::{promote, without_codes};
use crate::expression::Program;

/// Rows are computed a few at a time, and gathered until they pass either of these.
const GATHERED_ROWS: usize = 64 << 10;
const GATHERED_BYTES: usize = 8 << 20;

pub struct Computer {
    pub program: Program,
    pub schema: SchemaRef,
}

impl Computer {
    pub fn new(plan: &Computation, deadline: Option<Instant>) -> Result<Self> {
        let schema = Arc::new(try_schema_from_ipc_buffer(&plan.schema)?);
        Ok(Self { program: Program::compile(&plan.columns)?.until(deadline), schema })
    }

    pub fn next_batch(&self, batches: &mut Batches) -> Result<Option<RecordBatch>> {
        let (mut pieces, mut row_count, mut bytes) = (Vec::new(), 0, 0);
        while let Some((columns, rows)) = batches.next_batch()? {
            let values = self.program.values(&|at| columns[at as usize].clone(), rows)?;
            let arrays = values.into_iter().zip(&self.schema.fields);
            let arrays =
                arrays.map(|(one, field)| promote(&without_codes(one)?, field.data_type()));
            let piece = RecordBatch::try_new_with_options(
                self.schema.clone(),
                arrays.collect::<Result<_>>()?,
                &RecordBatchOptions::new().with_row_count(Some(rows)),
            )?;
            (row_count, bytes) = (row_count + rows, bytes + piece.get_array_memory_size());
            pieces.push(piece);
            if row_count >= GATHERED_ROWS || bytes >= GATHERED_BYTES || batches.is_late() {
                break;
            }
        }
        Ok((row_count > 0).then(|| concat_batches(&self.schema, &pieces)).transpose()?)
    }
}
