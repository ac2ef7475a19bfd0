//! Late materialisation: each conjunct is tested on the survivors of the last, and the other
//! columns are fetched and decoded only for the rows that pass them all.

use std::sync::Arc;

use arrow_array::{Array, ArrayRef, BooleanArray, RecordBatch, RecordBatchOptions};
use arrow_buffer::{BooleanBuffer, BooleanBufferBuilder};
use arrow_schema::{Schema, SchemaRef};
use arrow_select::filter::filter;
use offload_protocol::{Filter, Request};
use roaring::RoaringBitmap;

use crate::chunks::Input;
use crate::columns::{Batches, Columns};
use crate::conform::without_codes;
use crate::filter::Predicate;
use crate::footer::add_columns;
use crate::reduce::{self, Aggregator};
use crate::{Error, Result};

/// Small enough for the processor's cache.
const FILTER_BATCH_ROWS: usize = 8 << 10;
const OUTPUT_BATCH_ROWS: usize = 64 << 10;
/// Past this, a filter's columns are decoded again when they are needed, not held.
const MAX_KEPT_BYTES: usize = 32 << 20;

pub struct Scan {
    schema: SchemaRef,
    selection: BooleanBuffer,
    batches: Batches,
    aggregator: Option<Aggregator>,
}

impl Scan {
    /// Run the filter and fetch what the survivors need. `input` is not used again.
    pub fn start(request: &Request, input: &mut dyn Input) -> Result<Self> {
        let mut columns = Columns::new(request)?;
        let output: Vec<u32> = (0..request.projection.output_count).collect();
        let mut selection = live_rows(request)?;
        let stages = stages(&request.conjuncts)?;
        for (index, stage) in stages.iter().enumerate() {
            if selection.count_set_bits() > 0 {
                let later = &stages[index + 1..];
                let needed = |column| {
                    output.contains(&column)
                        || later.iter().any(|stage| stage.columns.contains(&column))
                };
                selection = stage.apply(&mut columns, &selection, needed, input)?;
            }
        }
        if let Some(top) = &request.top
            && selection.count_set_bits() as u64 > top.count
        {
            let keys: Vec<u32> = top.keys.iter().map(|key| key.column).collect();
            let keys = columns.open(&keys, &[], &selection, reduce::BATCH_ROWS, input)?;
            let winners = BooleanArray::new(reduce::first_rows(top, keys)?, None);
            columns.narrow(&winners)?;
            selection = narrowed(&selection, winners.values());
        }
        if let Some(past_limit) =
            request.limit.and_then(|limit| selection.set_indices().nth(limit as usize))
        {
            selection = selection.slice(0, past_limit);
        }
        let aggregator = request.aggregation.as_deref().map(Aggregator::new).transpose()?;
        let (coded, batch_rows) = match &aggregator {
            Some(aggregator) => (aggregator.coded_columns(), reduce::BATCH_ROWS),
            None => (Vec::new(), OUTPUT_BATCH_ROWS),
        };
        let batches = match selection.count_set_bits() {
            0 => Batches::default(),
            _ => columns.open(&output, &coded, &selection, batch_rows, input)?,
        };
        let fields = columns.schema.fields[..output.len()].to_vec();
        let schema = Schema::new_with_metadata(fields, columns.schema.metadata.clone());
        Ok(Self { schema: Arc::new(schema), selection, batches, aggregator })
    }

    pub fn schema(&self) -> &SchemaRef {
        self.aggregator.as_ref().map_or(&self.schema, |aggregator| &aggregator.schema)
    }

    pub fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        if let Some(aggregator) = &self.aggregator {
            return aggregator.next_partial(&mut self.batches);
        }
        let Some((arrays, rows)) = self.batches.next_batch()? else { return Ok(None) };
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        Ok(Some(RecordBatch::try_new_with_options(self.schema.clone(), arrays, &options)?))
    }

    /// The row of the row group that the next batch starts with, if there is one.
    pub fn next_row(&self) -> Option<u64> {
        if self.batches.remaining == 0 {
            return None;
        }
        let returned = self.selection.count_set_bits() - self.batches.remaining;
        self.selection.set_indices().nth(returned).map(|row| row as u64)
    }
}

fn live_rows(request: &Request) -> Result<BooleanBuffer> {
    let end = u32::try_from(request.end_row).map_err(|_| Error::TooLarge("the row group"))?;
    let first = request.first_row.min(end as u64) as usize;
    let mut live = BooleanBufferBuilder::new(end as usize);
    live.append_n(first, false);
    live.append_n(end as usize - first, true);
    if !request.deleted.is_empty() {
        let deleted = RoaringBitmap::deserialize_from(&request.deleted[..])?;
        deleted.range(..end).for_each(|row| live.set_bit(row as usize, false));
    }
    Ok(live.finish())
}

/// The conjuncts that test the same columns, so that one pass serves them all.
struct Stage {
    columns: Vec<u32>,
    terms: Vec<Predicate>,
}

fn stages(conjuncts: &[Filter]) -> Result<Vec<Stage>> {
    let mut stages: Vec<Stage> = Vec::new();
    for conjunct in conjuncts {
        let mut columns = Vec::new();
        add_columns(conjunct, &mut columns);
        columns.sort_unstable();
        columns.dedup();
        let predicate = Predicate::compile(conjunct)?;
        match stages.iter_mut().find(|stage| stage.columns == columns) {
            Some(stage) => stage.terms.push(predicate),
            None => stages.push(Stage { columns, terms: vec![predicate] }),
        }
    }
    Ok(stages)
}

impl Stage {
    /// The rows of `selection` that pass. Columns that are `needed` later are kept for them.
    fn apply(
        &self,
        columns: &mut Columns,
        selection: &BooleanBuffer,
        needed: impl Fn(u32) -> bool,
        input: &mut dyn Input,
    ) -> Result<BooleanBuffer> {
        let mut batches =
            columns.open(&self.columns, &self.columns, selection, FILTER_BATCH_ROWS, input)?;
        let mut survivors = BooleanBufferBuilder::new(batches.remaining);
        let worth_keeping =
            |&at: &usize| needed(self.columns[at]) && !columns.is_kept(self.columns[at]);
        let mut keeping: Vec<(usize, Vec<ArrayRef>)> =
            (0..self.columns.len()).filter(worth_keeping).map(|at| (at, Vec::new())).collect();
        let mut kept_bytes = 0;
        while let Some((arrays, rows)) = batches.next_batch()? {
            let column_at =
                |column| arrays[self.columns.partition_point(|&other| other < column)].clone();
            let passed = BooleanArray::new(Predicate::all(&self.terms, &column_at, rows)?, None);
            survivors.append_buffer(passed.values());
            for (at, pieces) in &mut keeping {
                let piece = without_codes(filter(&arrays[*at], &passed)?)?;
                kept_bytes += piece.get_buffer_memory_size();
                pieces.push(piece);
            }
            if kept_bytes > MAX_KEPT_BYTES {
                keeping.clear();
            }
        }
        let survivors = BooleanArray::new(survivors.finish(), None);
        columns.narrow(&survivors)?;
        for (at, pieces) in keeping {
            columns.keep(self.columns[at], &pieces)?;
        }
        Ok(narrowed(selection, survivors.values()))
    }
}

/// `selection` less the rows that `survivors`, which is over its set bits, leaves out.
fn narrowed(selection: &BooleanBuffer, survivors: &BooleanBuffer) -> BooleanBuffer {
    if survivors.len() == selection.len() {
        return survivors.clone();
    }
    let mut rows = BooleanBufferBuilder::new(selection.len());
    rows.append_n(selection.len(), false);
    for (row, survives) in selection.set_indices().zip(survivors) {
        if survives {
            rows.set_bit(row, true);
        }
    }
    rows.finish()
}
