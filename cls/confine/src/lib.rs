//! What a worker of an OSD or of the scan server gives up: its parent's descriptors, unbounded
//! memory and time, and most system calls.

use std::io;

use rustix::process::{Resource, Rlimit, setpriority_process, setrlimit};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

/// It includes the time that the OSD takes to read, which the class's own deadline does not.
const DEADLINE_SECONDS: u32 = 9;

/// Enough to compute, and to talk over the descriptor that is already open.
const ALLOWED_CALLS: &[i64] = &[
    libc::SYS_brk,
    libc::SYS_clock_gettime,
    libc::SYS_close,
    libc::SYS_exit,
    libc::SYS_exit_group,
    libc::SYS_futex,
    libc::SYS_getrandom,
    libc::SYS_madvise,
    libc::SYS_mmap,
    libc::SYS_mremap,
    libc::SYS_munmap,
    libc::SYS_recvfrom,
    libc::SYS_restart_syscall,
    libc::SYS_rt_sigprocmask,
    libc::SYS_rt_sigreturn,
    libc::SYS_sendto,
    libc::SYS_setitimer,
    libc::SYS_sigaltstack,
];

/// Close what the OSD left open, and undo its signal settings, which would mute the deadline.
pub fn drop_inheritance() -> io::Result<()> {
    let names = std::fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.file_name());
    let open: Vec<i32> = names.filter_map(|name| name.to_str()?.parse().ok()).collect();
    // SAFETY: nothing in this process owns a descriptor above 2 yet, and the set is initialised.
    unsafe {
        for descriptor in open.into_iter().filter(|&descriptor| descriptor > 2) {
            libc::close(descriptor);
        }
        let mut none = std::mem::zeroed();
        libc::sigemptyset(&mut none);
        libc::sigprocmask(libc::SIG_SETMASK, &none, std::ptr::null_mut());
        // Under seccomp, `abort` ends in a fault, on which Rust's own handler would loop.
        for signal in [libc::SIGALRM, libc::SIGSEGV, libc::SIGBUS] {
            libc::signal(signal, libc::SIG_DFL);
        }
    }
    Ok(())
}

pub fn restrict(memory_mb: u64, nice: i32, more_calls: &[i64]) -> io::Result<()> {
    let exactly = |limit| Rlimit { current: Some(limit), maximum: Some(limit) };
    setrlimit(Resource::Data, exactly(memory_mb << 20))?;
    // A core would hold users' rows.
    setrlimit(Resource::Core, exactly(0))?;
    // When the host runs out of memory, a worker should go before any OSD does.
    std::fs::write("/proc/self/oom_score_adj", "1000").ok();
    // Refused only where the OSD itself runs at a lower priority, which is then kept.
    setpriority_process(None, nice).ok();
    // SAFETY: these only set thresholds. Freed memory stays for the next call, which would
    // otherwise spend a good part of its time in page faults.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 16 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 32 << 20);
    }
    forbid_system_calls(more_calls).map_err(io::Error::other)
}

fn forbid_system_calls(more_calls: &[i64]) -> Result<(), seccompiler::Error> {
    let rules = ALLOWED_CALLS.iter().chain(more_calls).map(|&call| (call, Vec::new())).collect();
    let refused = SeccompAction::Errno(libc::EPERM as u32);
    let filter = SeccompFilter::new(
        rules,
        refused,
        SeccompAction::Allow,
        std::env::consts::ARCH.try_into()?,
    )?;
    seccompiler::apply_filter_all_threads(&BpfProgram::try_from(filter)?)
}

/// Ends the process unless it is dropped in time. The class has a shorter deadline, but an OSD that
/// has died cannot enforce it.
pub struct Deadline;

impl Deadline {
    pub fn start() -> Self {
        set_alarm(DEADLINE_SECONDS);
        Self
    }
}

impl Drop for Deadline {
    fn drop(&mut self) {
        set_alarm(0);
    }
}

fn set_alarm(seconds: u32) {
    let after = |seconds: u32| libc::timeval { tv_sec: seconds.into(), tv_usec: 0 };
    let timer = libc::itimerval { it_interval: after(0), it_value: after(seconds) };
    // SAFETY: the timer is a valid value, and the old one is not asked for.
    unsafe { libc::setitimer(libc::ITIMER_REAL, &timer, std::ptr::null_mut()) };
}
