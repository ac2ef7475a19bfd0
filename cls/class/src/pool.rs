//! The OSD's workers: few, started on demand, and never waited for.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use offload_protocol::Status;

use crate::config::Config;
use crate::osd::Context;
use crate::worker::{Failure, Worker};

const CONFIG_LIFETIME: Duration = Duration::from_secs(1);
/// Other clients' requests queue behind ours, and the class cannot see that queue. So once scans
/// have run for this long with no pause, further ones are refused, which empties it.
const MAX_RUN: Duration = Duration::from_millis(250);
/// A time without scans that is long enough for the queue to empty.
const PAUSE: Duration = Duration::from_millis(20);

struct Pool {
    config: Option<(Instant, Result<Config, String>)>,
    idle: Vec<Worker>,
    leased: u32,
    /// For how long some scan has been running, since the last pause and up to `changed`.
    run: Duration,
    /// When `leased` last changed.
    changed: Option<Instant>,
}

impl Pool {
    /// What `run` is by `now`.
    fn run_by(&self, now: Instant) -> Duration {
        let since = self.changed.map_or(PAUSE, |changed| now - changed);
        match self.leased {
            0 if since >= PAUSE => Duration::ZERO,
            0 => self.run,
            _ => self.run + since,
        }
    }

    fn count_lease(&mut self, change: i32) {
        let now = Instant::now();
        (self.run, self.changed) = (self.run_by(now), Some(now));
        self.leased = self.leased.saturating_add_signed(change);
    }
}

static POOL: Mutex<Pool> = Mutex::new(Pool {
    config: None,
    idle: Vec::new(),
    leased: 0,
    run: Duration::ZERO,
    changed: None,
});

fn pool() -> MutexGuard<'static, Pool> {
    POOL.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The right to run one call. Its worker returns to the pool only if the call ended cleanly.
pub struct Lease {
    config: Config,
    worker: Option<Worker>,
}

/// A lease, or the status and message to refuse the call with.
pub fn lease() -> Result<Lease, (Status, String)> {
    let mut pool = pool();
    let config = match &pool.config {
        Some((loaded, config)) if loaded.elapsed() < CONFIG_LIFETIME => config.clone(),
        _ => pool.config.insert((Instant::now(), Config::load())).1.clone(),
    };
    pool.idle.retain(|worker| config.as_ref() == Ok(&worker.config));
    let config = config.map_err(|cause| (Status::Disabled, cause))?;
    if !config.enabled {
        return Err((Status::Disabled, String::new()));
    }
    if pool.leased >= config.workers || pool.run_by(Instant::now()) >= MAX_RUN {
        return Err((Status::Busy, String::new()));
    }
    pool.count_lease(1);
    Ok(Lease { config, worker: pool.idle.pop() })
}

impl Lease {
    pub fn run(&mut self, context: &Context, request: &[u8]) -> Result<(), Failure> {
        let alive = self.worker.take().and_then(|mut worker| worker.is_alive().then_some(worker));
        let mut worker = alive.map_or_else(|| Worker::start(self.config), Ok)?;
        let outcome = worker.run(context, request);
        if matches!(outcome, Ok(()) | Err(Failure::Osd(_))) {
            self.worker = Some(worker);
        }
        outcome
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut pool = pool();
        pool.count_lease(-1);
        pool.idle.extend(self.worker.take());
    }
}
