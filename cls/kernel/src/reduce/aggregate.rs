//! Partial aggregates. Each batch is the whole result for a run of rows, so a scan may stop after
//! any of them and go on elsewhere; the client merges groups that appear in several.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use arrow_array::{ArrayRef, Int64Array, RecordBatch, UInt32Array};
use arrow_ipc::convert::try_schema_from_ipc_buffer;
use arrow_ord::sort::{SortColumn, lexsort_to_indices};
use arrow_schema::SchemaRef;
use arrow_select::take::{take, take_record_batch};
use offload_protocol::{AggregateFunction, Aggregation, Expression};

use super::groups::Groups;
use super::measures::{Accumulator, Rows};
use crate::Result;
use crate::batches::Batches;
use crate::expression::{Program, REPRESENTATIVE, Value};
use crate::footer::add_columns;
use crate::lanes::mistyped;

/// A partial result ends once it passes any of these. They bound its memory.
const MAX_STATES: usize = 256 << 10;
const MAX_STRING_BYTES: usize = 8 << 20;
/// From here on, a list of distinct values is worth sorting: it then compresses several times better.
const MIN_SORTED_ROWS: usize = 1024;

pub struct Aggregator {
    /// Gives what is grouped by, the keys, then the arguments of the measures that have one.
    pub program: Program,
    pub schema: SchemaRef,
    by_count: usize,
    key_count: usize,
    has_representatives: bool,
    /// The representatives that stand for nothing but a range of what is grouped by. Groups that
    /// agree in that range can share one, so that it takes no room once compressed.
    shared: Vec<(usize, Range<usize>)>,
    functions: Vec<AggregateFunction>,
}

impl Aggregator {
    pub fn new(plan: &Aggregation, deadline: Option<Instant>) -> Result<Self> {
        let schema = Arc::new(try_schema_from_ipc_buffer(&plan.schema)?);
        if schema.fields.len() != plan.keys.len() + plan.measures.len() {
            return Err(mistyped());
        }
        let (mut by, mut has_representatives) = (Vec::<&Expression>::new(), false);
        let mut shared = Vec::new();
        for (at, key) in plan.keys.iter().enumerate() {
            if key.function.as_deref() == Some(REPRESENTATIVE) {
                let start = by.len();
                by.extend(key.arguments.iter().skip(1));
                if schema.field(at).data_type().is_primitive() && stands_alone(&plan.keys, at) {
                    shared.push((at, start..by.len()));
                }
                has_representatives = true;
            } else {
                by.push(key);
            }
        }
        Ok(Self {
            by_count: by.len(),
            has_representatives,
            shared,
            program: Program::compile(by.into_iter().chain(plan.expressions()))?.until(deadline),
            schema,
            key_count: plan.keys.len(),
            functions: plan.measures.iter().map(|measure| measure.function).collect(),
        })
    }

    /// Aggregate the next rows of `batches`: all of them, unless a limit is met first.
    pub fn next_partial(&self, batches: &mut Batches) -> Result<Option<RecordBatch>> {
        let width = self.schema.fields.len();
        let by_count = self.by_count + self.has_representatives as usize;
        let kept_by = if self.shared.is_empty() { 0 } else { by_count };
        let mut groups = Groups::new(by_count, self.key_count + kept_by);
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
            let assigned = groups.assign(&by, &[keys, &by[..kept_by]].concat(), row_count)?;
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
        let by = arrays.split_off(self.key_count);
        for (at, range) in self.shared.iter().cloned() {
            arrays[at] = first_alike(&arrays[at], &[&by[range], &by[self.by_count..]].concat())?;
        }
        for (accumulator, field) in
            accumulators.into_iter().zip(&self.schema.fields[arrays.len()..])
        {
            arrays.push(accumulator.finish(&sizes, field.data_type())?);
        }
        self.sorted(RecordBatch::try_new(self.schema.clone(), arrays)?).map(Some)
    }

    fn sorted(&self, groups: RecordBatch) -> Result<RecordBatch> {
        let keys = &groups.columns()[..self.key_count];
        let is_list = self.functions.iter().all(|&function| function == AggregateFunction::Rows);
        let is_flat = keys.iter().all(|key| !key.data_type().is_nested());
        if !(is_list && is_flat && groups.num_rows() >= MIN_SORTED_ROWS) {
            return Ok(groups);
        }
        let keys = keys.iter().map(|key| SortColumn { values: key.clone(), options: None });
        Ok(take_record_batch(&groups, &lexsort_to_indices(&keys.collect::<Vec<_>>(), None)?)?)
    }
}

/// Whether a key reads just one column, which no other key reads.
fn stands_alone(keys: &[Expression], at: usize) -> bool {
    let columns = keys.iter().map(|key| {
        let mut columns = Vec::new();
        add_columns(key, &mut columns);
        columns
    });
    let mut others: Vec<_> = columns.collect();
    let own = others.remove(at);
    own.iter().all(|column| *column == own[0] && !others.iter().any(|one| one.contains(column)))
}

/// For each row, the value of the first row that is the same in `by`.
fn first_alike(values: &ArrayRef, by: &[ArrayRef]) -> Result<ArrayRef> {
    let mut groups = Groups::new(by.len(), 1);
    let assigned = groups.assign(by, std::slice::from_ref(values), values.len())?;
    Ok(take(&groups.into_keys()?[0], &UInt32Array::from(assigned), None)?)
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
