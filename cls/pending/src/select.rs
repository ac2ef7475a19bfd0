//! The scan of one row object: every pending key, and the pending rows that pass a filter.

use std::collections::HashMap;

use arrow_array::ArrayRef;
use arrow_array::cast::AsArray;
use offload_kernel::{Error, Input, Program, Result, ipc};
use offload_protocol::Compression;
use offload_protocol::rows::{Selected, Selection, SelectionRef};
use offload_rows::flex::{self, Value};
use offload_rows::layout::decode_object;
use offload_rows::{MAX_OBJECT_BYTES, VERSION};
use planus::{Builder, ReadAsRoot};

use crate::decode::{decode_field, decode_rows};
use crate::fields::Layout;
use crate::{damaged, refused};

/// No `scan.Request` starts with this: as its root's offset, it lies past the largest request.
const MAGIC: &[u8] = b"ROWS";
/// Smaller replies gain less from compression than it costs.
const COMPRESS_FROM_ROWS: usize = 256;

pub fn encode_request(selection: &Selection) -> Vec<u8> {
    [MAGIC, Builder::new().finish(selection, None)].concat()
}

pub fn is_request(request: &[u8]) -> bool {
    request.starts_with(MAGIC)
}

/// Answer a request with a `Selected`, from one read of the object and so from one state of it.
pub fn run(request: &[u8], input: &mut dyn Input) -> Result<Vec<u8>> {
    let selection = SelectionRef::read_as_root(request.strip_prefix(MAGIC).unwrap_or_default())?;
    if selection.version()? != VERSION {
        return Err(Error::invalid("the request is for another version of row objects"));
    }
    let selection = Selection::try_from(selection)?;
    let layout = Layout::decode(&selection.schema)?;
    let object = input.read(0..MAX_OBJECT_BYTES as u64)?;
    let (header, mut records) = decode_object(&object).map_err(refused)?;
    records.retain(|record| record.epoch > selection.flushed);
    let mut keys = Vec::new();
    records.iter().for_each(|record| keys.extend_from_slice(record.key));
    let (mut stream, mut row_keys) = (Vec::new(), Vec::new());
    if !layout.columns.is_empty() {
        let numbered = records.iter().zip(0u32..).filter_map(|(r, at)| Some((r.values?, at)));
        let (rows, numbers): (Vec<_>, Vec<_>) = numbered.unzip();
        let rows = rows.into_iter().map(|values| flex::root(values).map(Value::Map));
        let rows = rows.collect::<Option<Vec<_>>>().ok_or_else(damaged)?;
        let passing = matching(&selection, &layout, &rows)?;
        if selection.itemised {
            row_keys = passing.iter().map(|&row| numbers[row]).collect();
        }
        let rows: Vec<_> = passing.into_iter().map(|row| rows[row]).collect();
        if !rows.is_empty() {
            let batch = decode_rows(&layout, &rows)?;
            let compression =
                if rows.len() < COMPRESS_FROM_ROWS { Compression::Plain } else { Compression::Lz4 };
            let mut writer = ipc::writer(batch.schema_ref(), compression)?;
            writer.write(&batch)?;
            stream = writer.into_inner()?;
        }
    }
    let mut builder = Builder::new();
    let items = if selection.itemised { &records[..] } else { &[] };
    let key_lengths: Vec<_> = items.iter().map(|record| record.key.len() as u32).collect();
    let written: Vec<_> = items.iter().map(|record| record.written(&header)).collect();
    let count = records.len() as u32;
    let selected = Selected::create(
        &mut builder,
        &header,
        keys,
        count,
        stream,
        key_lengths,
        written,
        row_keys,
    );
    Ok(builder.finish(selected, None).to_vec())
}

fn matching(selection: &Selection, layout: &Layout, rows: &[Value]) -> Result<Vec<usize>> {
    let unknown = || Error::invalid("the filter tests a column that the request lacks");
    let mut roots: HashMap<u32, ArrayRef> = HashMap::new();
    let mut tested = Vec::new();
    for column in &selection.tested {
        let (&root, inner) = column.path.split_first().ok_or_else(unknown)?;
        let mut array = match roots.get(&root) {
            Some(array) => array.clone(),
            None => decode_field(layout.columns.get(root as usize).ok_or_else(unknown)?, rows)?,
        };
        roots.insert(root, array.clone());
        for &at in inner {
            let field = array.as_struct_opt().and_then(|outer| outer.columns().get(at as usize));
            array = field.ok_or_else(unknown)?.clone();
        }
        tested.push(array);
    }
    let filter = Program::compile([&*selection.filter])?;
    let passes = filter.all_true(&|at| tested[at as usize].clone(), rows.len())?;
    Ok(passes.set_indices().collect())
}
