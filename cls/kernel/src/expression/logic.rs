//! The functions whose result may not depend on all their arguments: AND, OR, CASE and COALESCE.

use arrow_buffer::BooleanBuffer;
use arrow_schema::DataType;
use arrow_select::interleave::interleave;

use super::value::Value;
use crate::Result;
use crate::conform::promote;
use crate::lanes::mistyped;

pub fn and(terms: &[Value], _: &DataType, rows: usize) -> Result<Value> {
    decided_by(false, terms, rows)
}

pub fn or(terms: &[Value], _: &DataType, rows: usize) -> Result<Value> {
    decided_by(true, terms, rows)
}

/// One term that is `decisive` settles a row, whether the others are unknown or have failed.
fn decided_by(decisive: bool, terms: &[Value], rows: usize) -> Result<Value> {
    if let [only] = terms {
        return Ok(only.clone());
    }
    let (mut any, mut none) = (BooleanBuffer::new_unset(rows), BooleanBuffer::new_set(rows));
    for term in terms {
        any |= &term.rows_that_are(decisive)?;
        none &= &term.rows_that_are(!decisive)?;
    }
    let known = Some((&any | &none).into());
    let failed = terms.iter().flat_map(|term| &term.failed).map(|failed| failed & &!&any);
    let failed: Vec<_> = failed.collect();
    Ok(Value::boolean(if decisive { any } else { none }, known).failing(&failed))
}

/// The arguments are conditions and values in turn, then the value where no condition is true.
pub fn case(arguments: &[Value], kind: &DataType, rows: usize) -> Result<Value> {
    let (branches, [otherwise]) = arguments.as_chunks() else { return Err(mistyped()) };
    let branches = branches.iter().map(|[when, then]| Ok((when.rows_that_are(true)?, when, then)));
    first_of(&branches.collect::<Result<Vec<_>>>()?, otherwise, kind, rows)
}

pub fn coalesce(arguments: &[Value], kind: &DataType, rows: usize) -> Result<Value> {
    let (last, others) = arguments.split_last().ok_or_else(mistyped)?;
    let branches: Vec<_> = others.iter().map(|one| (one.valid_rows(), one, one)).collect();
    first_of(&branches, last, kind, rows)
}

/// The first argument, and the second in the rows where that has failed.
pub fn recover(arguments: &[Value], kind: &DataType, rows: usize) -> Result<Value> {
    let [first, second] = arguments else { return Err(mistyped()) };
    let unfailed = Value::from(first.array.clone());
    match &first.failed {
        Some(failed) => first_of(&[(failed.clone(), &unfailed, second)], &unfailed, kind, rows),
        None => Ok(unfailed),
    }
}

/// The first argument, failed in the rows where the second is true.
pub fn fail_if(arguments: &[Value], _: &DataType, _: usize) -> Result<Value> {
    let [value, condition] = arguments else { return Err(mistyped()) };
    Ok(value.clone().failing(condition.failed.iter().chain([&condition.rows_that_are(true)?])))
}

/// A branch is the rows that take it, the value that says so, and the value that they take.
fn first_of(
    branches: &[(BooleanBuffer, &Value, &Value)],
    otherwise: &Value,
    kind: &DataType,
    rows: usize,
) -> Result<Value> {
    let mut picks: Vec<_> = (0..rows).map(|row| (branches.len(), row)).collect();
    let (mut undecided, mut failed) = (BooleanBuffer::new_set(rows), Vec::new());
    for (branch, (holds, when, then)) in branches.iter().enumerate() {
        let taking = &undecided & holds;
        taking.set_indices().for_each(|row| picks[row].0 = branch);
        failed.extend(when.failed.iter().map(|failed| failed & &undecided));
        failed.extend(then.failed.iter().map(|failed| failed & &taking));
        undecided ^= &taking;
    }
    failed.extend(otherwise.failed.iter().map(|failed| failed & &undecided));
    let choices = branches.iter().map(|&(_, _, then)| then).chain([otherwise]);
    let arrays = choices.map(|one| promote(&one.plain()?, kind)).collect::<Result<Vec<_>>>()?;
    let picked = interleave(&arrays.iter().map(AsRef::as_ref).collect::<Vec<_>>(), &picks)?;
    Ok(Value::from(picked).failing(&failed))
}
