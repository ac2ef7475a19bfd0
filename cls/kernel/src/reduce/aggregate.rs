//! Partial aggregates. Each batch is the whole result for a run of rows, so a scan may stop after
//! any of them and go on elsewhere; the client merges groups that appear in several.

use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_ipc::convert::try_schema_from_ipc_buffer;
use arrow_schema::SchemaRef;
use offload_protocol::{Aggregation, Function};

use super::arithmetic::evaluate;
use super::groups::Groups;
use super::lanes::mistyped;
use super::measures::{Accumulator, Rows};
use crate::Result;
use crate::columns::Batches;

/// A partial result ends once it passes any of these. They bound its memory, and its time.
const MAX_STATES: usize = 256 << 10;
const MAX_STRING_BYTES: usize = 8 << 20;
const MAX_OPERATIONS: usize = 16 << 20;

pub struct Aggregator {
    plan: Aggregation,
    pub schema: SchemaRef,
}

impl Aggregator {
    pub fn new(plan: &Aggregation) -> Result<Self> {
        let schema = Arc::new(try_schema_from_ipc_buffer(&plan.schema)?);
        if schema.fields.len() != plan.key_count as usize + plan.measures.len() {
            return Err(mistyped());
        }
        Ok(Self { plan: plan.clone(), schema })
    }

    /// The columns that may come as dictionary arrays: keys that nothing is computed from.
    pub fn coded_columns(&self) -> Vec<u32> {
        let is_operand = |column| {
            let mut steps = self.plan.steps.iter();
            steps.any(|step| step.kind == offload_protocol::StepKind::Column && step.left == column)
        };
        (0..self.plan.key_count).filter(|&column| !is_operand(column)).collect()
    }

    /// Aggregate the next rows of `batches`: all of them, unless a limit is met first.
    pub fn next_partial(&self, batches: &mut Batches) -> Result<Option<RecordBatch>> {
        let Aggregation { key_count, steps, measures, .. } = &self.plan;
        let width = self.schema.fields.len();
        let mut groups = Groups::new(*key_count as usize);
        let mut sizes: Vec<i64> = Vec::new();
        let mut accumulators: Vec<_> =
            measures.iter().map(|one| Accumulator::new(one.function)).collect();
        let mut operations = 0;
        while let Some((columns, row_count)) = batches.next_batch()? {
            let assigned = groups.assign(&columns, row_count)?;
            let rows = Rows { groups: &assigned, group_count: groups.count };
            sizes.resize(groups.count, 0);
            match &mut sizes[..] {
                [only] => *only += row_count as i64,
                sizes => assigned.iter().for_each(|&group| sizes[group as usize] += 1),
            }
            let operands = evaluate(steps, &columns, row_count)?;
            for (measure, accumulator) in measures.iter().zip(&mut accumulators) {
                if measure.function != Function::Rows {
                    accumulator
                        .add(operands.get(measure.step as usize).ok_or_else(mistyped)?, rows)?;
                }
            }
            operations += row_count * (width + steps.len());
            let string_bytes: usize = accumulators.iter().map(|one| one.string_bytes).sum();
            if groups.count * width > MAX_STATES
                || groups.key_bytes + string_bytes > MAX_STRING_BYTES
                || operations > MAX_OPERATIONS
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
