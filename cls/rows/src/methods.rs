//! The class's methods on row objects. A write applies whole or, after any error, not at all.

use std::borrow::Cow;
use std::cmp::Ordering;

use offload_protocol::rows::{
    ChangeRef, Found, Header, Kind, LookupRef, OperationRef, Order, PutRef, UndoRef, WriteRef,
};
use planus::{Builder, ReadAsRoot};

use crate::graves::{self, Grave};
use crate::layout::{self, Record};
use crate::slots::{Place, Slots};
use crate::{
    Error, MAX_OBJECT_BYTES, MAX_ROW_BYTES, MAX_WRITE_BYTES, NO_SUCH_OBJECT, Object, Refusal,
    Result, VERSION, flex,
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
            return object.write(0, &layout::encode_object(&first, &[], &[], 0)?);
        }
        (opened, _) => opened?,
    };
    let header = &mut slots.header;
    if header.version < VERSION {
        (header.version, header.migrated_seconds) = (VERSION, written_seconds as u32);
        if header.records > 0 {
            header.pending_since_millis = header.written_seconds.min(written_seconds) * 1000;
        }
    }
    header.written_seconds = written_seconds;
    match operation {
        OperationRef::Create(_) => {}
        OperationRef::Put(request) => put(&mut slots, request, now_millis)?,
        OperationRef::Advance(to) => header.open = header.open.max(to.open()?),
        OperationRef::Trim(request) => trim(&mut slots, request.through()?, now_millis)?,
        OperationRef::Close(_) => header.closed = true,
        OperationRef::Undo(request) => undo(&mut slots, request, now_millis)?,
    }
    slots.commit()
}

/// Answer a `Lookup` with a `Found`.
pub fn lookup(object: &mut dyn Object, request: &[u8]) -> Result<Vec<u8>> {
    require(request.len() <= MAX_WRITE_BYTES, Refusal::TooLarge)?;
    let request = LookupRef::read_as_root(request)?;
    require(request.version()? == VERSION, Refusal::WrongVersion)?;
    let mut slots = Slots::open(object)?;
    let mut builder = Builder::new();
    let (keys, mut records, mut refusals) = (request.keys()?, Vec::new(), Vec::new());
    slots.expect_records(keys.len())?;
    for key in keys {
        let key = key?.key()?;
        slots.spend(key.len())?;
        if let Some(record) = slots.find(key)?.record()? {
            let written_millis = record.written(&slots.header);
            records.push(Record { written_millis, ..record }.build(&mut builder));
        }
        // Only a request that repeats its keys gets this far.
        require(builder.len() <= MAX_OBJECT_BYTES + MAX_ROW_BYTES, Refusal::TooLarge)?;
    }
    if let Some(trial) = request.trial()? {
        slots.expect_records(trial.changes()?.len())?;
        for change in trial.changes()? {
            refusals.push(match judge(&mut slots, trial, change?) {
                Ok(_) => 0,
                Err(Error::Refused(refusal)) if refusal != Refusal::Full => refusal as u16,
                Err(error) => return Err(error),
            });
        }
    }
    let found = Found::create(&mut builder, &slots.header, records, refusals);
    Ok(builder.finish(found, None).to_vec())
}

fn put(slots: &mut Slots, request: PutRef, written_millis: u64) -> Result<()> {
    require(!slots.header.closed, Refusal::Closed)?;
    let changes = request.changes()?;
    slots.expect_records(changes.len())?;
    for (done, change) in changes.iter().enumerate() {
        let change = change?;
        let Accepted { place, values, sequence } = judge(slots, request, change)?;
        let (key, epoch, values) = (change.key()?, slots.header.open, values.as_deref());
        let record = Record { key, epoch, values, written_millis, sequence };
        slots.store(place, record, changes.len() - done - 1)?;
    }
    Ok(())
}

/// What a change makes of its key's record.
struct Accepted<'a> {
    place: Place,
    values: Option<Cow<'a, [u8]>>,
    sequence: Option<i64>,
}

fn judge<'a>(slots: &mut Slots, put: PutRef, change: ChangeRef<'a>) -> Result<Accepted<'a>> {
    let (key, kind, given) = (change.key()?, change.kind()?, change.values()?);
    let fits = |bytes: &[u8]| require(key.len() + bytes.len() <= MAX_ROW_BYTES, Refusal::TooLarge);
    fits(given)?;
    // Checking a byte costs many times what copying one does.
    slots.spend(16 * (key.len() + given.len()))?;
    let place = slots.find(key)?;
    let (stored, flushed) = (place.record()?, put.flushed()?);
    // A record that the caller's snapshot lacks may have been flushed and dropped.
    let is_stale = flushed.is_some_and(|flushed| slots.header.trimmed > flushed);
    require(!is_stale || kind == Kind::Patch, Refusal::Stale)?;

    let sequence = change.sequence()?;
    let mut last = stored.and_then(|record| Some((record.sequence?, record.values.is_none())));
    if sequence.is_some() && kind != Kind::Patch {
        last = last.max(slots.buried_sequence(key)?.map(|buried| (buried, true)));
    }
    if let (Some(sequence), Some((last, was_deleted))) = (sequence, last) {
        let wins = match (put.order()?, sequence.cmp(&last)) {
            (Order::Always, _) | (_, Ordering::Greater) | (Order::NotOlder, Ordering::Equal) => {
                true
            }
            (Order::Newer, Ordering::Equal) => kind == Kind::Tombstone && !was_deleted,
            (_, Ordering::Less) => false,
        };
        require(wins, Refusal::Outdated)?;
    }
    let sequence = sequence.max(last.map(|(last, _)| last));

    let values = match kind {
        Kind::Tombstone => None,
        Kind::Row => Some(flex::verified(given).map(|_| given.into()).ok_or(Refusal::Malformed)?),
        Kind::Patch => {
            let changes = flex::verified(given).ok_or(Refusal::Malformed)?;
            let overruled = change.overruled_millis()?;
            let pending = stored.filter(|record| {
                Some(record.epoch) > flushed && Some(record.written(&slots.header)) != overruled
            });
            let (row, if_unsound) = match pending {
                Some(pending) => (pending.values.ok_or(Refusal::Deleted)?, Refusal::Damaged),
                None if is_stale => return Err(Refusal::Stale.into()),
                None => (change.base()?.ok_or(Refusal::NeedsBase)?, Refusal::Malformed),
            };
            fits(row)?;
            slots.spend(8 * row.len())?;
            let row = flex::verified(row).and_then(|row| flex::patched(row, changes));
            let row = row.ok_or(if_unsound)?;
            fits(&row)?;
            Some(row.into())
        }
    };
    Ok(Accepted { place, values, sequence })
}

fn trim(slots: &mut Slots, through: u64, now_millis: u64) -> Result<()> {
    // The open epoch is still being written, so no flush can have committed it.
    require(through < slots.header.open, Refusal::Malformed)?;
    if through <= slots.header.trimmed {
        return Ok(());
    }
    slots.header.trimmed = through;
    slots.compact(0, |header, records, stored| {
        let mut graves: Vec<_> = stored.as_chunks().0.iter().map(Grave::decode).collect();
        let deletes = records.iter().filter(|r| r.epoch <= through && r.values.is_none());
        graves.extend(deletes.filter_map(|record| {
            let (sequence, written_millis) = (record.sequence?, record.written_millis);
            Some(Grave { hash: Grave::hash_of(record.key), sequence, written_millis })
        }));
        records.retain(|record| record.epoch > through);
        header.pending_since_millis = oldest(header, records);
        graves::encode(graves, now_millis)
    })
}

fn undo(slots: &mut Slots, request: UndoRef, now_millis: u64) -> Result<()> {
    let (after, until) = (request.after_millis()?, request.until_millis()?);
    let (through, is_undone) = (request.through()?, |millis| after < millis && millis <= until);
    if until <= slots.header.undone_millis {
        return Ok(());
    }
    slots.header.undone_millis = until;
    slots.compact(0, |header, records, stored| {
        records.retain(|record| record.epoch > through || !is_undone(record.written(header)));
        header.pending_since_millis = oldest(header, records);
        let graves = stored.as_chunks().0.iter().map(Grave::decode);
        graves::encode(graves.filter(|g| !is_undone(g.written_millis)).collect(), now_millis)
    })
}

fn oldest(header: &Header, records: &[Record]) -> u64 {
    records.iter().map(|record| record.written(header)).min().unwrap_or(0)
}

fn require(condition: bool, otherwise: Refusal) -> Result<()> {
    if condition { Ok(()) } else { Err(otherwise.into()) }
}
