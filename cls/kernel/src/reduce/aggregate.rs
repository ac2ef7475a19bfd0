//! Partial aggregates. Each batch is the whole result for a run of rows, so a scan may stop after
//! any of them and go on elsewhere; the client merges groups that appear in several.

use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_ipc::convert::try_schema_from_ipc_buffer;
use arrow_schema::SchemaRef;
use offload_protocol::{AggregateFunction, Aggregation};

use super::groups::Groups;
use super::measures::{Accumulator, Rows};
use crate::Result;
use crate::batches::Batches;
use crate::expression::Program;
use crate::lanes::mistyped;

/// A partial result ends once it passes any of these. They bound its memory.
const MAX_STATES: usize = 256 << 10;
const MAX_STRING_BYTES: usize = 8 << 20;

pub struct Aggregator {
    /// Gives the keys, then the arguments of the measures that have one.
    pub program: Program,
    pub schema: SchemaRef,
    key_count: usize,
    functions: Vec<AggregateFunction>,
}

impl Aggregator {
    pub fn new(plan: &Aggregation) -> Result<Self> {
        let schema = Arc::new(try_schema_from_ipc_buffer(&plan.schema)?);
        if schema.fields.len() != plan.keys.len() + plan.measures.len() {
            return Err(mistyped());
        }
        Ok(Self {
            program: Program::compile(plan.expressions())?,
            schema,
            key_count: plan.keys.len(),
            functions: plan.measures.iter().map(|measure| measure.function).collect(),
        })
    }

    /// Aggregate the next rows of `batches`: all of them, unless a limit is met first.
    pub fn next_partial(&self, batches: &mut Batches) -> Result<Option<RecordBatch>> {
        let width = self.schema.fields.len();
        let mut groups = Groups::new(self.key_count);
        let mut sizes: Vec<i64> = Vec::new();
        let mut accumulators: Vec<_> =
            self.functions.iter().copied().map(Accumulator::new).collect();
        while let Some((columns, row_count)) = batches.next_batch()? {
            let values = self.program.values(&|at| columns[at as usize].clone(), row_count)?;
            let (keys, arguments) = values.split_at(self.key_count);
            let assigned = groups.assign(keys, row_count)?;
            let rows = Rows { groups: &assigned, group_count: groups.count };
            sizes.resize(groups.count, 0);
            match &mut sizes[..] {
                [only] => *only += row_count as i64,
                sizes => assigned.iter().for_each(|&group| sizes[group as usize] += 1),
            }
            let fed = accumulators.iter_mut().filter(|one| one.function != AggregateFunction::Rows);
            for (accumulator, argument) in fed.zip(arguments) {
                accumulator.add(argument, rows)?;
            }
            let string_bytes: usize = accumulators.iter().map(|one| one.string_bytes).sum();
            if groups.count * width > MAX_STATES
                || groups.key_bytes + string_bytes > MAX_STRING_BYTES
                || batches.is_late()
            {
                break;
            }
        }
        if sizes.is_empty() {
            return Ok(None);
        }
        let mut arrays = groups.into_keys()?;
        for (accumulator, field) in
            accumulators.into_iter().zip(&self.schema.fields[arrays.len()..])
        {
            arrays.push(accumulator.finish(&sizes, field.data_type())?);
        }
        Ok(Some(RecordBatch::try_new(self.schema.clone(), arrays)?))
    }
}
