//! The class's end of the channel to one worker. Nothing that the worker says is trusted.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use memmap2::MmapMut;
use offload_protocol::channel::{
    CHANNEL_VERSION, Message, READ_AREA, REPLY_AREA, REQUEST_AREA, SHARED_BYTES,
};
use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags, fallocate, fcntl_add_seals, memfd_create};

use crate::config::{Config, WORKER_NAME};
use crate::osd::{Context, Errno, beside_class};

/// What each area of shared memory keeps between calls: enough for an ordinary row group.
const RESIDENT_BYTES: usize = 8 << 20;
/// How long one call waits for its worker in all. Other clients' requests wait for the call.
const PATIENCE: Duration = Duration::from_millis(600);
/// A worker that is late with less processor time than this was stopped or starved, not slow.
const FAIR_CPU_TIME: Duration = Duration::from_millis(200);

pub enum Failure {
    /// The OSD could not read the object or take the reply. The worker is sound.
    Osd(Errno),
    /// The host has no processor time for the worker, so the client had better do the work.
    Stalled,
    Worker(String),
}

pub struct Worker {
    pub config: Config,
    process: Child,
    socket: UnixStream,
    memory: File,
    shared: MmapMut,
}

impl Worker {
    pub fn start(config: Config) -> Result<Self, Failure> {
        Self::spawn(config)
            .map_err(|error| Failure::Worker(format!("cannot start {WORKER_NAME}: {error}")))
    }

    fn spawn(config: Config) -> io::Result<Self> {
        let memory =
            File::from(memfd_create(WORKER_NAME, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
        memory.set_len(SHARED_BYTES as u64)?;
        // Were the worker to shrink it, the OSD would die of SIGBUS.
        fcntl_add_seals(&memory, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        // SAFETY: the size is sealed, and these bytes are only copied, never interpreted.
        let shared = unsafe { MmapMut::map_mut(&memory)? };
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_write_timeout(Some(PATIENCE))?;
        // With these options Rust uses posix_spawn, so the OSD's address space is not copied.
        let process = Command::new(beside_class(WORKER_NAME))
            .args([CHANNEL_VERSION, &config.memory_mb.to_string(), &config.nice.to_string()])
            .env_clear()
            .stdin(OwnedFd::from(theirs))
            .stdout(memory.try_clone()?)
            .stderr(Stdio::null())
            .spawn()?;
        Ok(Self { config, process, socket, memory, shared })
    }

    pub fn is_alive(&mut self) -> bool {
        matches!(self.process.try_wait(), Ok(None))
    }

    /// Hand over a request, serve the worker's reads, and output its reply.
    pub fn run(&mut self, context: &Context, request: &[u8]) -> Result<(), Failure> {
        let outcome = self.converse(context, request).map_err(|error| match error.kind() {
            ErrorKind::ResourceBusy => Failure::Stalled,
            ErrorKind::WouldBlock | ErrorKind::TimedOut => {
                Failure::Worker("the worker ran out of time".to_owned())
            }
            _ => Failure::Worker("the worker crashed, was killed or ran out of memory".to_owned()),
        })?;
        outcome.map_err(Failure::Osd)
    }

    fn converse(&mut self, context: &Context, request: &[u8]) -> io::Result<Result<(), Errno>> {
        let (mut patience, cpu_before) = (PATIENCE, self.cpu_time()?);
        self.shared[REQUEST_AREA][..request.len()].copy_from_slice(request);
        Message::Request { length: request.len() as u32 }.send(&mut self.socket)?;
        let (mut filled, mut read_failure) = (0, None);
        loop {
            match self.await_message(&mut patience, cpu_before)? {
                Message::Read { offset, length } => {
                    let room = self.shared[READ_AREA][filled..].get_mut(..length as usize);
                    let length = context
                        .read(offset, room.ok_or(ErrorKind::InvalidData)?)
                        .unwrap_or_else(|errno| {
                            read_failure = Some(errno);
                            0
                        });
                    filled += length;
                    Message::Filled { length: length as u32 }.send(&mut self.socket)?;
                }
                Message::Reply { length } => {
                    let reply = self.shared[REPLY_AREA]
                        .get(..length as usize)
                        .ok_or(ErrorKind::InvalidData)?;
                    let outcome = read_failure.map_or_else(|| context.output(reply), Err);
                    self.release(REQUEST_AREA, request.len())?;
                    self.release(READ_AREA, filled)?;
                    self.release(REPLY_AREA, length as usize)?;
                    return Ok(outcome);
                }
                _ => return Err(ErrorKind::InvalidData.into()),
            }
        }
    }

    fn await_message(
        &mut self,
        patience: &mut Duration,
        cpu_before: Duration,
    ) -> io::Result<Message> {
        if !patience.is_zero() {
            let started = Instant::now();
            self.socket.set_read_timeout(Some(*patience))?;
            let received = Message::receive(&mut self.socket);
            *patience = patience.saturating_sub(started.elapsed());
            if !received.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
                return received;
            }
        }
        let is_starved = self.cpu_time()?.saturating_sub(cpu_before) < FAIR_CPU_TIME;
        Err(if is_starved { ErrorKind::ResourceBusy } else { ErrorKind::TimedOut }.into())
    }

    fn cpu_time(&self) -> io::Result<Duration> {
        let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
        // SAFETY: each call writes only through the pointer that it is given.
        let is_read = unsafe {
            libc::clock_getcpuclockid(self.process.id() as libc::pid_t, &mut clock) == 0
                && libc::clock_gettime(clock, &mut time) == 0
        };
        let time = Duration::new(time.tv_sec as u64, time.tv_nsec as u32);
        is_read.then_some(time).ok_or(ErrorKind::NotFound.into())
    }

    fn release(&self, area: Range<usize>, used: usize) -> io::Result<()> {
        if used > RESIDENT_BYTES {
            let (start, length) = (area.start + RESIDENT_BYTES, area.len() - RESIDENT_BYTES);
            fallocate(
                &self.memory,
                FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
                start as u64,
                length as u64,
            )?;
        }
        Ok(())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // Both fail only if the process is already gone.
        self.process.kill().ok();
        self.process.wait().ok();
    }
}
