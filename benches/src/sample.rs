//! What one run gave.

use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Unit {
    #[serde(rename = "ms")]
    Millisecond,
    #[serde(rename = "MiB")]
    Mebibyte,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Reading {
    pub name: String,
    pub unit: Unit,
    pub value: f64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Sample {
    pub warm_up: bool,
    /// In the order taken. A run that failed keeps those that it got to.
    pub readings: Vec<Reading>,
    pub error: Option<String>,
}

impl Sample {
    pub fn take(warm_up: bool, measure: impl FnOnce(&mut Self) -> Result<()>) -> Self {
        let mut sample = Self { warm_up, ..Self::default() };
        sample.error = measure(&mut sample).err().map(|error| format!("{error:#}"));
        sample
    }

    pub fn time(&mut self, name: &str, time: Duration) {
        self.record(name, Unit::Millisecond, time.as_secs_f64() * 1e3);
    }

    pub fn size(&mut self, name: &str, kib: u64) {
        self.record(name, Unit::Mebibyte, kib as f64 / 1024.0);
    }

    fn record(&mut self, name: &str, unit: Unit, value: f64) {
        self.readings.push(Reading { name: name.to_owned(), unit, value });
    }
}
