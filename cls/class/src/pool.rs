//! The OSD's workers: few, started on demand, and never waited for.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use offload_protocol::Status;

use crate::config::Config;
use crate::osd::Call;
use crate::worker::{Failure, Worker};

const CONFIG_LIFETIME: Duration = Duration::from_secs(1);

struct Pool {
    config: Option<(Instant, Result<Config, String>)>,
    idle: Vec<Worker>,
    leased: u32,
}

static POOL: Mutex<Pool> = Mutex::new(Pool { config: None, idle: Vec::new(), leased: 0 });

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
    if pool.leased >= config.workers {
        return Err((Status::Busy, String::new()));
    }
    pool.leased += 1;
    Ok(Lease { config, worker: pool.idle.pop() })
}

impl Lease {
    pub fn run(&mut self, call: &Call, request: &[u8]) -> Result<(), Failure> {
        let alive = self.worker.take().and_then(|mut worker| worker.is_alive().then_some(worker));
        let mut worker = alive.map_or_else(|| Worker::start(self.config), Ok)?;
        let outcome = worker.run(call, request);
        if matches!(outcome, Ok(()) | Err(Failure::Osd(_))) {
            self.worker = Some(worker);
        }
        outcome
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut pool = pool();
        pool.leased -= 1;
        pool.idle.extend(self.worker.take());
    }
}
