//! Warm pools.

use serde::Serialize;

#[derive(Default)]
pub struct Pools;

#[derive(Serialize)]
pub struct Summary {
    pub template: String,
    pub cpus: u8,
    pub memory_mib: u32,
    pub ready: usize,
    pub wanted: usize,
}

impl Pools {
    /// The operator's, and those that this project has drawn on.
    pub fn seen_by(&self, _project: &str) -> Vec<Summary> {
        Vec::new()
    }
}
