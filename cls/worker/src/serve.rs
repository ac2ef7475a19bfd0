//! Answers one request, within bounds of time and size.

use std::time::{Duration, Instant};

use offload_kernel::{Error, Input, Result, Scan, features, ipc};
use offload_pending::select;
use offload_protocol::{MAX_REPLY_BYTES, Reply, Request, Status};
use rustix::time::{ClockId, clock_gettime};

/// The call holds a placement group's lock, so after this it hands back a cursor.
const TIME_SLICE: Duration = Duration::from_millis(200);
/// A row group that would take more processor time than this is left to the client. That is
/// judged only by a call that has had enough time to show its speed.
const MAX_ROW_GROUP_MICROS: u64 = 10_000_000;
const TELLING_MICROS: u64 = 80_000;
const MAX_ROWS: u64 = 4 << 20;
const MAX_MESSAGE_CHARS: usize = 500;
const HEADER_ROOM: usize = 4096;

/// The reply and its payload. Every failure is a reply too: Ceph drops a failed method's output.
pub fn answer(request: &[u8], input: &mut dyn Input) -> (Reply, Vec<u8>) {
    let cpu_before = cpu_micros();
    let (reply, payload) = Error::catching(|| scan(request, input)).unwrap_or_else(|error| {
        let status = match error {
            Error::ChecksumMismatch => Status::ChecksumMismatch,
            Error::ShortInput => Status::ShortObject,
            // With more processor time the same call may well succeed.
            Error::OutOfTime if cpu_micros() - cpu_before < TIME_SLICE.as_micros() as u64 => {
                Status::Busy
            }
            Error::TooLarge(_) | Error::OutOfTime => Status::TooLarge,
            Error::Overflow => Status::Overflow,
            Error::Input(_) | Error::Invalid(_) => Status::Failed,
        };
        (Reply::new(status, error.to_string()), Vec::new())
    });
    let message = reply.message.chars().take(MAX_MESSAGE_CHARS).collect();
    (Reply { message, cpu_micros: cpu_micros() - cpu_before, ..reply }, payload)
}

fn scan(request: &[u8], input: &mut dyn Input) -> Result<(Reply, Vec<u8>)> {
    if select::is_request(request) {
        return Ok((Reply::new(Status::Done, ""), select::run(request, input)?));
    }
    let (deadline, cpu_before) = (Instant::now() + TIME_SLICE, cpu_micros());
    let Some(mut lacking) = Request::needs_of(request)? else {
        return Ok(announcement(Status::WrongVersion, ""));
    };
    lacking.retain(|&need| !features().any(|feature| feature == need));
    if !lacking.is_empty() {
        return Ok(announcement(Status::Unsupported, &lacking.join(", ")));
    }
    let mut request = Request::decode(request)?;
    if let Some(packed) = &request.packed {
        return scan(&ipc::unpack_request(packed)?, input);
    }
    let asked_end = request.end_row;
    request.end_row = asked_end.min(request.first_row.saturating_add(MAX_ROWS));
    let mut scan = Scan::start_within(&request, input, Some(deadline))?;
    let (payload, unpacked_bytes) = match scan.next_batch()? {
        None => (Vec::new(), 0),
        Some(only) if scan.next_row().is_none() && ipc::is_worth_packing(&only) => {
            ipc::packed(&only)?
        }
        Some(first) => {
            let mut writer = ipc::writer(scan.schema(), request.compression)?;
            writer.write(&first)?;
            while writer.get_ref().len() < request.max_reply_bytes as usize
                && Instant::now() < deadline
            {
                let Some(batch) = scan.next_batch()? else { break };
                writer.write(&batch)?;
            }
            (writer.into_inner()?, 0)
        }
    };
    if payload.len() > MAX_REPLY_BYTES - HEADER_ROOM {
        return Err(Error::TooLarge("a row"));
    }
    let next_row = scan.next_row().unwrap_or(request.end_row);
    let (spent, rows_done) =
        (cpu_micros() - cpu_before, next_row.saturating_sub(request.first_row));
    let calls_left = asked_end.saturating_sub(next_row) / rows_done.max(1);
    let is_cut_by_time = payload.len() < request.max_reply_bytes as usize && rows_done < MAX_ROWS;
    if is_cut_by_time
        && spent > TELLING_MICROS
        && spent.saturating_mul(calls_left) > MAX_ROW_GROUP_MICROS
    {
        return Err(Error::TooLarge("the work on this row group"));
    }
    let status = if next_row < asked_end { Status::More } else { Status::Done };
    let unpacked_bytes = unpacked_bytes as u32;
    Ok((Reply { next_row, unpacked_bytes, ..Reply::new(status, "") }, payload))
}

/// A refusal that says what this worker can do.
fn announcement(status: Status, message: &str) -> (Reply, Vec<u8>) {
    let features = Some(features().map(String::from).collect());
    (Reply { features, ..Reply::new(status, message) }, Vec::new())
}

fn cpu_micros() -> u64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as u64 * 1_000_000 + time.tv_nsec as u64 / 1000
}
