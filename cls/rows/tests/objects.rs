//! The methods against a map, and against damaged requests and objects.
//!
//! `LAKEHOUSE_OFFLOAD_FUZZ_ITERATIONS` raises the number of damaged inputs.

use std::collections::BTreeMap;

use flexbuffers::{Blob, Reader};
use offload_protocol::rows as wire;
use offload_protocol::rows::Operation;
use offload_rows::layout::{HEADER_BYTES, decode_header, decode_object, encode_header};
use offload_rows::{Error, MAX_OBJECT_BYTES, Object, Refusal, Result, VERSION, flex};
use planus::{Builder, ReadAsRoot};

/// Keeps a call's changes from its own reads, and drops them if it fails, as an OSD does.
#[derive(Clone, Default)]
struct Stored {
    bytes: Vec<u8>,
    staged: Vec<u8>,
}

impl Object for Stored {
    fn read(&self, offset: usize, destination: &mut [u8]) -> Result<usize> {
        let rest = self.bytes.get(offset..).unwrap_or_default();
        let length = rest.len().min(destination.len());
        destination[..length].copy_from_slice(&rest[..length]);
        Ok(length)
    }

    fn write(&mut self, offset: usize, data: &[u8]) -> Result<()> {
        assert!(!data.is_empty() && offset + data.len() <= MAX_OBJECT_BYTES);
        self.staged.resize(self.staged.len().max(offset + data.len()), 0);
        self.staged[offset..][..data.len()].copy_from_slice(data);
        Ok(())
    }

    fn remove(&mut self) -> Result<()> {
        self.staged.clear();
        Ok(())
    }
}

impl Stored {
    fn created() -> Self {
        let mut object = Self::default();
        object.apply(Operation::Create(Box::default())).unwrap();
        object
    }

    fn call(&mut self, request: &[u8], now_millis: u64) -> Result<()> {
        self.staged = self.bytes.clone();
        offload_rows::write(self, request, now_millis)?;
        self.bytes = std::mem::take(&mut self.staged);
        Ok(())
    }

    fn apply(&mut self, operation: Operation) -> Result<()> {
        self.call(&encoded(operation), 0)
    }

    fn find(&mut self, key: &[u8]) -> Option<wire::Record> {
        let reply = offload_rows::lookup(self, &lookup(key)).unwrap();
        let found = wire::Found::try_from(wire::FoundRef::read_as_root(&reply).unwrap()).unwrap();
        found.records.into_iter().next()
    }
}

fn encoded(operation: Operation) -> Vec<u8> {
    let write = wire::Write { version: VERSION, deadline_millis: 1000, operation };
    Builder::new().finish(&write, None).to_vec()
}

fn lookup(key: &[u8]) -> Vec<u8> {
    let keys = vec![wire::Key { key: key.to_vec() }];
    let Operation::Put(trial) = event(3, 1, true) else { unreachable!() };
    let request = wire::Lookup { version: VERSION, keys, trial: Some(trial) };
    Builder::new().finish(request, None).to_vec()
}

fn change((key, values): (u64, Option<Vec<u8>>)) -> wire::Change {
    wire::Change {
        key: key.to_le_bytes().to_vec(),
        kind: if values.is_some() { wire::Kind::Row } else { wire::Kind::Tombstone },
        values: values.unwrap_or_default(),
        sequence: None,
        base: None,
        overruled_millis: None,
    }
}

fn put_of(changes: Vec<wire::Change>, flushed: Option<u64>) -> Operation {
    Operation::Put(Box::new(wire::Put { changes, order: wire::Order::Newer, flushed }))
}

fn put(rows: impl IntoIterator<Item = (u64, Option<Vec<u8>>)>) -> Operation {
    put_of(rows.into_iter().map(change).collect(), None)
}

fn event(key: u64, sequence: i64, has_row: bool) -> Operation {
    let plain = change((key, has_row.then(|| number(sequence))));
    put_of(vec![wire::Change { sequence: Some(sequence), ..plain }], None)
}

fn patch(key: u64, changes: Vec<u8>, base: Option<Vec<u8>>, flushed: u64) -> Operation {
    let patch = wire::Change { kind: wire::Kind::Patch, base, ..change((key, Some(changes))) };
    put_of(vec![patch], Some(flushed))
}

fn advance(open: u64) -> Operation {
    Operation::Advance(Box::new(wire::Advance { open }))
}

fn trim(through: u64) -> Operation {
    Operation::Trim(Box::new(wire::Trim { through }))
}

/// A row with a value of every kind.
fn row(number: i64, text_bytes: usize) -> Vec<u8> {
    let mut builder = flex::builder();
    let mut map = builder.start_map();
    map.push("1", number);
    map.push("2", "x".repeat(text_bytes).as_str());
    let mut list = map.start_vector("3");
    list.push(());
    list.push(Blob(&[0u8, 255][..]));
    list.start_map().push("4", true);
    for length in 1..6 {
        let mut numbers = list.start_vector();
        (0..length).for_each(|at| numbers.push(-300i64 * at));
    }
    list.start_vector().push(0.1f64);
    list.end_vector();
    map.end_map();
    builder.take_buffer()
}

fn number(value: i64) -> Vec<u8> {
    let mut builder = flex::builder();
    builder.start_map().push("1", value);
    builder.take_buffer()
}

/// What the flexbuffers crate's own reader makes of a row.
fn shown(values: &[u8]) -> String {
    Reader::get_root(values).unwrap().to_string()
}

struct Random(u64);

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        self.0 += 1;
        (offload_rows::hash_key(&self.0.to_le_bytes()) % limit as u64) as usize
    }

    /// Damage the first `within` bytes, or cut the end off.
    fn damage(&mut self, bytes: &mut Vec<u8>, within: usize) {
        for _ in 0..1 + self.below(4) {
            let at = self.below(within.min(bytes.len()));
            match self.below(12) {
                0 => bytes.truncate(at + 1),
                1..4 => bytes[at] = [0, 1, 0x7f, 0x80, 0xff][self.below(5)],
                4..6 => bytes[at..].iter_mut().take(4).for_each(|byte| *byte = 0xff),
                _ => bytes[at] ^= 1 << self.below(8),
            }
        }
    }
}

#[test]
fn random_changes_agree_with_a_map() {
    let (mut object, mut random) = (Stored::created(), Random(0));
    let mut model: BTreeMap<u64, (u64, Option<(i64, usize)>)> = BTreeMap::new();
    let mut open = 1;
    for step in 0..3000 {
        let key = random.below(700) as u64;
        match random.below(100) {
            0 => {
                open += 1;
                object.apply(advance(open)).unwrap();
            }
            1 if open > 2 => {
                object.apply(trim(open - 2)).unwrap();
                model.retain(|_, (epoch, _)| *epoch > open - 2);
            }
            2..40 => {
                let outcome = object.apply(patch(key, number(step << 20), None, 0));
                match model.get_mut(&key) {
                    Some((epoch, Some((value, _)))) => {
                        outcome.unwrap();
                        (*epoch, *value) = (open, step << 20);
                    }
                    Some((_, None)) => assert_eq!(outcome, Err(Refusal::Deleted.into())),
                    None => assert!(outcome.is_err()),
                }
            }
            _ => {
                let mut rows = Vec::new();
                for _ in 0..1 + random.below(20) {
                    let key = random.below(700) as u64;
                    let shape = (random.below(5) > 0).then(|| (step, 1 << random.below(13)));
                    model.insert(key, (open, shape));
                    rows.push((key, shape.map(|(value, size)| row(value, size))));
                }
                object.apply(put(rows)).unwrap();
            }
        }
        let stored = object.find(&key.to_le_bytes());
        let stored = stored.map(|r| (r.epoch, (!r.tombstone).then(|| shown(&r.values))));
        let wanted = model.get(&key).map(|&(e, shape)| (e, shape.map(|(v, n)| shown(&row(v, n)))));
        assert_eq!(stored, wanted);
        let (header, records) = decode_object(&object.bytes).unwrap();
        assert_eq!((header.end as usize, records.len()), (object.bytes.len(), model.len()));
    }
}

#[test]
fn a_patch_uses_its_base_only_when_that_is_safe() {
    let mut object = Stored::created();
    let value = |object: &mut Stored| shown(&object.find(&7u64.to_le_bytes()).unwrap().values);
    assert_eq!(object.apply(patch(7, number(1), None, 0)), Err(Refusal::NeedsBase.into()));
    object.apply(patch(7, number(1), Some(row(0, 1)), 0)).unwrap();
    object.apply(patch(7, number(2), Some(row(0, 9)), 0)).unwrap();
    assert_eq!(value(&mut object), shown(&row(2, 1)));
    object.apply(advance(2)).unwrap();
    object.apply(patch(7, number(3), Some(row(0, 5)), 1)).unwrap();
    assert_eq!(value(&mut object), shown(&row(3, 5)));
    assert_eq!(object.apply(trim(2)), Err(Refusal::Malformed.into()));
    object.apply(advance(3)).unwrap();
    object.apply(trim(2)).unwrap();
    assert_eq!(object.apply(patch(7, number(4), Some(row(0, 1)), 1)), Err(Refusal::Stale.into()));
}

#[test]
fn a_delete_outlives_its_flush_for_a_week_and_without_its_key() {
    let (mut object, key) = (Stored::created(), 0x0123_4567_89ab_cdef);
    for (sequence, has_row, wins) in [(5, true, true), (5, true, false), (5, false, true)] {
        assert_eq!(object.apply(event(key, sequence, has_row)).is_ok(), wins);
    }
    (0..500).for_each(|other| object.apply(event(other, 9, false)).unwrap());
    object.apply(advance(10)).unwrap();
    for (days, is_kept) in [(0, true), (7, true), (8, false)] {
        let write =
            wire::Write { version: VERSION, deadline_millis: !0, operation: trim(days + 1) };
        object.call(Builder::new().finish(&write, None), days * 86_400_000).unwrap();
        assert!(!object.bytes.windows(8).any(|bytes| bytes == key.to_le_bytes()));
        let replayed = object.clone().apply(event(key, 5, true));
        assert_eq!(replayed.err(), is_kept.then_some(Refusal::Outdated.into()));
        assert!(object.clone().apply(event(key, 6, true)).is_ok());
    }
}

#[test]
fn the_largest_header_fits_its_area() {
    let header = wire::Header {
        version: VERSION,
        open: !0,
        trimmed: !0,
        closed: true,
        index_entries: 256,
        records: 1,
        end: 1 << 20,
        dead_bytes: 1,
        written_seconds: !0,
        pending_since_millis: !0,
        undone_millis: !0,
        migrated_seconds: !0,
        graves: 1,
    };
    assert_eq!(decode_header(&encode_header(&header)), Ok(header));
}

#[test]
fn late_closed_and_oversized_writes_are_refused() {
    let mut object = Stored::created();
    let request = encoded(put([(1, None)]));
    assert_eq!(Stored::default().call(&request, 0), Err(Error::Store(2)));
    assert_eq!(object.call(&request, 1001), Err(Refusal::Expired.into()));
    assert_eq!(object.apply(put([(1, Some(row(0, 1 << 20)))])), Err(Refusal::TooLarge.into()));
    object.apply(Operation::Close(Box::default())).unwrap();
    assert_eq!(object.call(&request, 0), Err(Refusal::Closed.into()));
}

#[test]
fn dead_space_is_reclaimed_and_a_full_object_keeps_its_rows() {
    let mut object = Stored::created();
    for size in (1..200).map(|step| step * 1000) {
        object.apply(put([(0, Some(row(0, size)))])).unwrap();
        assert!(object.bytes.len() < 4 * size + (128 << 10));
    }
    let full = (1..).find(|&key| object.apply(put([(key, Some(row(0, 100_000)))])).is_err());
    let (full, big) = (full.unwrap(), Some(row(0, 100_000)));
    assert_eq!(object.apply(put([(full, big)])), Err(Refusal::Full.into()));
    assert!(object.bytes.len() > MAX_OBJECT_BYTES * 7 / 8);
    assert_eq!(decode_object(&object.bytes).unwrap().1.len() as u64, full);
}

#[test]
fn deep_and_shared_values_are_refused() {
    fn nest(vector: &mut flexbuffers::VectorBuilder, depth: usize) {
        if depth > 0 {
            nest(&mut vector.start_vector(), depth - 1);
        }
    }
    for (depth, is_sound) in [(60, true), (70, false)] {
        let mut builder = flex::builder();
        nest(&mut builder.start_map().start_vector("1"), depth);
        assert_eq!(flex::verified(builder.view()).is_some(), is_sound);
    }
    let mut sharing = flexbuffers::Builder::default();
    let mut map = sharing.start_map();
    let mut list = map.start_vector("1");
    (0..100).for_each(|_| list.start_map().push(&"k".repeat(1000), ()));
    list.end_vector();
    map.end_map();
    assert!(flex::verified(sharing.view()).is_none());
}

#[test]
fn damaged_requests_and_objects_never_panic() {
    let iterations = std::env::var("LAKEHOUSE_OFFLOAD_FUZZ_ITERATIONS");
    let iterations = iterations.map_or(50_000, |count| count.parse().expect("a whole number"));
    let mut sound = Stored::created();
    (20..30).for_each(|key| sound.apply(event(key, 1, false)).unwrap());
    [advance(2), trim(1)].into_iter().for_each(|step| sound.apply(step).unwrap());
    sound.apply(put((0..12).map(|key| (key, (key > 0).then(|| row(5, 9)))))).unwrap();
    sound.apply(advance(3)).unwrap();
    let requests = [
        put((0..9).map(|key| (2 * key, Some(row(1, 60))))),
        put((0..200).map(|key| (key, None))),
        patch(3, row(1, 99), None, 0),
        patch(99, number(1), Some(row(1, 1)), 1),
        trim(2),
        advance(9),
        event(4, 1, false),
        Operation::Undo(Box::new(wire::Undo { after_millis: 0, until_millis: 9, through: 2 })),
    ];
    let requests: Vec<_> = requests.into_iter().map(encoded).chain([lookup(&[3; 8])]).collect();
    let (mut random, mut applied) = (Random(1 << 40), 0u64);
    for _ in 0..iterations {
        let mut object = sound.clone();
        let mut request = requests[random.below(requests.len())].clone();
        let part = random.below(4);
        match part {
            0 => random.damage(&mut object.bytes, HEADER_BYTES / 2),
            1 => random.damage(&mut object.bytes, usize::MAX),
            _ => random.damage(&mut request, usize::MAX),
        }
        offload_rows::lookup(&mut object, &request).ok();
        applied += object.call(&request, 0).is_ok() as u64;
        let rows_are_sound = decode_object(&object.bytes).is_ok_and(|(_, records)| {
            records.iter().filter_map(|r| r.values).all(|row| flex::verified(row).is_some())
        });
        assert!(rows_are_sound || part < 2, "a request damaged the object");
    }
    assert!(applied > iterations / 20 && applied < iterations);
}
