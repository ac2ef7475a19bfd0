//! The object class: the part of this project that runs inside ceph-osd. It decodes no Parquet and
//! parses no scan request; both happen in a worker process.

mod config;
mod osd;
mod pool;
mod rows;
mod worker;

use std::ffi::{c_int, c_void};

use offload_protocol::{MAX_REQUEST_BYTES, Reply, Status};

use crate::osd::{Context, Errno};
use crate::worker::Failure;

/// # Safety
/// Only the shim calls this, with its own context and `length` readable bytes at `input`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn offload_scan(
    context: *mut c_void,
    input: *const u8,
    length: usize,
) -> c_int {
    unsafe { osd::run_method(context, input, length, scan) }
}

/// # Safety
/// As for [`offload_scan`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn offload_write_rows(
    context: *mut c_void,
    input: *const u8,
    length: usize,
) -> c_int {
    unsafe { osd::run_method(context, input, length, rows::write) }
}

/// # Safety
/// As for [`offload_scan`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn offload_find_row(
    context: *mut c_void,
    input: *const u8,
    length: usize,
) -> c_int {
    unsafe { osd::run_method(context, input, length, rows::lookup) }
}

fn scan(context: &Context, request: &[u8]) -> Result<(), Errno> {
    let refuse = |status, message: &str| context.output(&Reply::new(status, message).encode());
    if request.len() > MAX_REQUEST_BYTES {
        return refuse(Status::TooLarge, "the filter is too large for one call");
    }
    let mut lease = match pool::lease() {
        Ok(lease) => lease,
        Err((status, message)) => return refuse(status, &message),
    };
    match lease.run(context, request) {
        Ok(()) => Ok(()),
        Err(Failure::Osd(errno)) => Err(errno),
        Err(Failure::Stalled) => {
            osd::log("a worker got too little processor time; its call went back to the client");
            refuse(Status::Busy, "")
        }
        Err(Failure::Worker(cause)) => {
            osd::log(&cause);
            refuse(Status::WorkerLost, &cause)
        }
    }
}
