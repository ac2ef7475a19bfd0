//! The operator's settings: `key = value` lines in a file beside the class.

use std::io::ErrorKind;
use std::ops::RangeInclusive;
use std::time::SystemTime;

use crate::osd::beside_class;

pub const WORKER_NAME: &str = "lakehouse-offload-worker";
const FILE_NAME: &str = "lakehouse-offload.conf";

#[derive(Clone, Copy, PartialEq)]
pub struct Config {
    pub enabled: bool,
    pub workers: u32,
    pub memory_mb: u32,
    pub nice: u32,
    /// Not a setting, but like one it retires running workers when it changes.
    worker_modified: Option<SystemTime>,
}

impl Config {
    /// The error is for the operator. Scans stay off meanwhile: the file may be meant to stop them.
    pub fn load() -> Result<Self, String> {
        let worker_modified =
            beside_class(WORKER_NAME).metadata().and_then(|file| file.modified()).ok();
        let mut config =
            Self { enabled: true, workers: 4, memory_mb: 512, nice: 0, worker_modified };
        let bytes = match std::fs::read(beside_class(FILE_NAME)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(config),
            other => other.map_err(|error| format!("cannot read {FILE_NAME}: {error}"))?,
        };
        let text = String::from_utf8_lossy(&bytes);
        for (index, line) in text.trim_start_matches('\u{feff}').lines().enumerate() {
            let setting = line.split(['#', ';']).next().unwrap_or_default().trim();
            if !setting.is_empty() {
                config
                    .set(&setting.to_lowercase())
                    .map_err(|cause| format!("{FILE_NAME}, line {}: {cause}", index + 1))?;
            }
        }
        Ok(config)
    }

    fn set(&mut self, setting: &str) -> Result<(), String> {
        let (key, value) = setting.split_once('=').ok_or("expected `key = value`")?;
        // As in ceph.conf, spaces and dashes in a key stand for underscores.
        let key = key.trim().replace([' ', '-'], "_");
        let value = value.trim().trim_matches(['"', '\'']);
        let number = |range: RangeInclusive<u32>| {
            let parsed = value.parse().ok().filter(|number| range.contains(number));
            parsed.ok_or_else(|| {
                format!("{key} must be a whole number from {} to {}", range.start(), range.end())
            })
        };
        match (key.as_str(), value) {
            ("enabled", "true" | "yes" | "on" | "1") => self.enabled = true,
            ("enabled", "false" | "no" | "off" | "0") => self.enabled = false,
            ("enabled", _) => return Err("enabled must be true or false".to_owned()),
            ("workers", _) => self.workers = number(1..=64)?,
            ("memory_mb", _) => self.memory_mb = number(16..=65536)?,
            ("nice", _) => self.nice = number(0..=19)?,
            _ => return Err("the keys are enabled, workers, memory_mb and nice".to_owned()),
        }
        Ok(())
    }
}
