//! Partial aggregates. Each batch is the whole result for a run of rows, so a scan may stop after
//! any of them and go on elsewhere; the client merges groups that appear in several.

use std::sync::Arc;
use std::time::Instant;

use arrow_array::{ArrayRef, Int64Array, RecordBatch};
use arrow_ipc::convert::try_schema_from_ipc_buffer;
use arrow_schema::SchemaRef;
use offload_protocol::{AggregateFunction, Aggregation, Expression};

use super::groups::Groups;
use super::measures::{Accumulator, Rows};
use crate::Result;
use crate::batches::Batches;
use crate::expression::{Program, REPRESENTATIVE, Value};
use crate::lanes::mistyped;

/// A partial result ends once it passes any of these. They bound its memory.
const MAX_STATES: usize = 256 << 10;
const MAX_STRING_BYTES: usize = 8 << 20;

pub struct Aggregator {
    /// Gives what is grouped by, the keys, then the arguments of the measures that have one.
    pub program: Program,
    pub schema: SchemaRef,
    by_count: usize,
    key_count: usize,
    has_representatives: bool,
    functions: Vec<AggregateFunction>,
}

impl Aggregator {
    pub fn new(plan: &Aggregation, deadline: Option<Instant>) -> Result<Self> {
        let schema = Arc::new(try_schema_from_ipc_buffer(&plan.schema)?);
        if schema.fields.len() != plan.keys.len() + plan.measures.len() {
            return Err(mistyped());
        }
        let (mut by, mut has_representatives) = (Vec::<&Expression>::new(), false);
        for key in &plan.keys {
            if key.function.as_deref() == Some(REPRESENTATIVE) {
                by.extend(key.arguments.iter().skip(1));
                has_representatives = true;
            } else {
                by.push(key);
            }
        }
        Ok(Self {
            by_count: by.len(),
            has_representatives,
            program: Program::compile(by.into_iter().chain(plan.expressions()))?.until(deadline),
            schema,
            key_count: plan.keys.len(),
            functions: plan.measures.iter().map(|measure| measure.function).collect(),
        })
    }

    /// Aggregate the next rows of `batches`: all of them, unless a limit is met first.
    pub fn next_partial(&self, batches: &mut Batches) -> Result<Option<RecordBatch>> {
        let width = self.schema.fields.len();
        let mut groups =
            Groups::new(self.by_count + self.has_representatives as usize, self.key_count);
        let mut sizes: Vec<i64> = Vec::new();
        let mut accumulators: Vec<_> =
            self.functions.iter().copied().map(Accumulator::new).collect();
        while let Some((columns, row_count)) = batches.next_batch()? {
            let mut by = self.program.run(&|at| columns[at as usize].clone(), row_count)?;
            let values = by.split_off(self.by_count).into_iter().map(Value::checked);
            let values = values.collect::<Result<Vec<_>>>()?;
            let apart = self.has_representatives.then(|| apart(&by, row_count, batches.remaining));
            let by: Vec<_> = by.into_iter().map(|value| value.array).chain(apart).collect();
            let (keys, arguments) = values.split_at(self.key_count);
            let assigned = groups.assign(&by, keys, row_count)?;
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

/// A key that gives each row in which a value failed a group of its own, so that the caller sees
/// the row. `later_rows` is the number of rows after this batch.
fn apart(values: &[Value], rows: usize, later_rows: usize) -> ArrayRef {
    let mut numbers = vec![0; rows];
    for failed in values.iter().flat_map(|value| &value.failed) {
        failed.set_indices().for_each(|row| numbers[row] = (later_rows + rows - row) as i64);
    }
    Arc::new(Int64Array::from(numbers))
}
