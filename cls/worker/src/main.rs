//! The process in which an OSD's scans run. A bad page can make arrow-rs abort, spin or allocate
//! without end; here that costs one call, where in the OSD it would cost the OSD.
//!
//! The class starts it with a socket as standard input and shared memory as standard output.

mod link;
mod serve;

use std::process::ExitCode;
use std::{env, io};

use offload_confine as confine;
use offload_protocol::channel::CHANNEL_VERSION;

use crate::link::Link;

fn main() -> io::Result<ExitCode> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let limits = match &arguments[..] {
        [version, memory_mb, nice] if version == CHANNEL_VERSION => {
            memory_mb.parse().ok().zip(nice.parse().ok())
        }
        _ => None,
    };
    let Some((memory_mb, nice)) = limits else {
        let protocol = offload_protocol::VERSION;
        eprintln!("lakehouse-offload worker, protocol {protocol}: only the object class starts it");
        return Ok(ExitCode::FAILURE);
    };
    confine::drop_inheritance()?;
    let mut link = Link::attach()?;
    confine::restrict(memory_mb, nice, &[])?;
    // The socket closes when the OSD ends, however it ends, and that ends this loop.
    while let Ok(request) = link.next_request() {
        let _deadline = confine::Deadline::start();
        let (reply, payload) = serve::answer(&request, &mut link);
        link.reply(&reply.encode(), &payload)?;
    }
    Ok(ExitCode::SUCCESS)
}
