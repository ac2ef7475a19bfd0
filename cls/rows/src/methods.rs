//! The class's methods on row objects. A write applies whole or, after any error, not at all.

use offload_protocol::rows::{Found, Header, LookupRef, OperationRef, PatchRef, PutRef, WriteRef};
use planus::{Builder, ReadAsRoot};

use crate::layout::{self, Record};
use crate::slots::Slots;
use crate::{
    Error, MAX_ROW_BYTES, MAX_WRITE_BYTES, NO_SUCH_OBJECT, Object, Refusal, Result, VERSION, flex,
};

impl From<planus::Error> for Error {
    /// For requests. Stored bytes that do not parse are `Damaged`.
    fn from(_: planus::Error) -> Self {
        Refusal::Malformed.into()
    }
}

/// Apply a `Write`, given the Unix time.
pub fn write(object: &mut dyn Object, request: &[u8], now_millis: u64) -> Result<()> {
    require(request.len() <= MAX_WRITE_BYTES, Refusal::TooLarge)?;
    let request = WriteRef::read_as_root(request)?;
    require(request.version()? == VERSION, Refusal::WrongVersion)?;
    require(now_millis <= request.deadline_millis()?, Refusal::Expired)?;
    let (operation, written_seconds) = (request.operation()?, now_millis / 1000);
    let mut slots = match (Slots::open(object), operation) {
        (Err(NO_SUCH_OBJECT), OperationRef::Create(_)) => {
            let first = Header { open: 1, written_seconds, ..Header::default() };
            return object.write(0, &layout::encode_object(&first, &[], 0)?);
        }
        (opened, _) => opened?,
    };
    slots.header.written_seconds = written_seconds;
    match operation {
        OperationRef::Create(_) => {}
        OperationRef::Put(request) => put(&mut slots, request)?,
        OperationRef::Patch(request) => patch(&mut slots, request)?,
        OperationRef::Advance(to) => slots.header.open = slots.header.open.max(to.open()?),
        OperationRef::Trim(request) => trim(&mut slots, request.through()?)?,
        OperationRef::Close(_) => slots.header.closed = true,
    }
    slots.commit()
}

/// Answer a `Lookup` with a `Found`.
pub fn lookup(object: &mut dyn Object, request: &[u8]) -> Result<Vec<u8>> {
    require(request.len() <= MAX_WRITE_BYTES, Refusal::TooLarge)?;
    let request = LookupRef::read_as_root(request)?;
    require(request.version()? == VERSION, Refusal::WrongVersion)?;
    let mut slots = Slots::open(object)?;
    let place = slots.find(request.key()?)?;
    let mut builder = Builder::new();
    let record = place.record()?.map(|record| record.build(&mut builder));
    let found = Found::create(&mut builder, &slots.header, record);
    Ok(builder.finish(found, None).to_vec())
}

fn put(slots: &mut Slots, request: PutRef) -> Result<()> {
    require(!slots.header.closed, Refusal::Closed)?;
    let records = request.records()?;
    slots.expect_records(records.len())?;
    for (done, record) in records.iter().enumerate() {
        let Record { key, values, .. } = Record::of(record?)?;
        let size = key.len() + values.map_or(0, <[u8]>::len);
        require(size <= MAX_ROW_BYTES, Refusal::TooLarge)?;
        // Checking a byte costs many times what copying one does.
        slots.spend(16 * size)?;
        require(values.is_none_or(|row| flex::verified(row).is_some()), Refusal::Malformed)?;
        slots.store(key, values, records.len() - done - 1)?;
    }
    Ok(())
}

fn patch(slots: &mut Slots, request: PatchRef) -> Result<()> {
    require(!slots.header.closed, Refusal::Closed)?;
    let (key, flushed) = (request.key()?, request.flushed()?);
    let fits = |bytes: &[u8]| require(key.len() + bytes.len() <= MAX_ROW_BYTES, Refusal::TooLarge);
    let changes = request.changes()?;
    fits(changes)?;
    let changes = flex::verified(changes).ok_or(Refusal::Malformed)?;
    let place = slots.find(key)?;
    let (row, if_unsound) = match place.record()?.filter(|record| record.epoch > flushed) {
        Some(pending) => (pending.values.ok_or(Refusal::Deleted)?, Refusal::Damaged),
        // A record newer than the caller's base row may have been flushed and dropped.
        None if slots.header.trimmed > flushed => return Err(Refusal::Stale.into()),
        None => (request.base()?.ok_or(Refusal::NeedsBase)?, Refusal::Malformed),
    };
    fits(row)?;
    let row = flex::verified(row).and_then(|row| flex::patched(row, changes)).ok_or(if_unsound)?;
    fits(&row)?;
    slots.store(key, Some(&row), 0)
}

fn trim(slots: &mut Slots, through: u64) -> Result<()> {
    // The open epoch is still being written, so no flush can have committed it.
    require(through < slots.header.open, Refusal::Malformed)?;
    if through <= slots.header.trimmed {
        return Ok(());
    }
    slots.header.trimmed = through;
    slots.compact(|record| record.epoch > through, 0)
}

fn require(condition: bool, otherwise: Refusal) -> Result<()> {
    if condition { Ok(()) } else { Err(otherwise.into()) }
}
