//! The main thread: it owns the VM, serves its devices, and carries out requests one at a time.

mod config_file;
mod operations;
mod request;
mod snapshots;

use std::io;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use serde_json::{Value, json};

pub use self::request::{Error, Operation, Query, Reply, Request, Setting};
use crate::blueprint::{Blueprint, cannot_open};
use crate::bus::{Halt, lock};
use crate::config::ensure;
use crate::mmds::Store;
use crate::poll::{Bell, Poller};
use crate::report::{logger, metrics};
use crate::vm::{Ending, Supervisor, Vm};

/// The release of Firecracker whose API this is.
pub const API_LEVEL: &str = "1.13.0";

enum Phase {
    Configuring,
    Running(Vm),
    Paused(Vm),
}

enum Message {
    Request(Box<Request>, Sender<Reply>),
    Ended(Ending),
}

/// How other threads reach the main one.
#[derive(Clone)]
pub struct Mailbox {
    messages: Sender<Message>,
    bell: Arc<Bell>,
}

impl Mailbox {
    pub fn call(&self, request: Request) -> Reply {
        let (reply, answer) = channel();
        self.post(Message::Request(request.into(), reply));
        answer.recv().unwrap_or(Err(Error::Ended))
    }

    fn post(&self, message: Message) {
        // Nobody listens once the VM has ended.
        let _ = self.messages.send(message);
        self.bell.ring();
    }
}

pub struct Options {
    pub id: String,
    pub boot_timer: bool,
    pub metadata_limit: usize,
}

pub struct Control {
    id: String,
    boot_timer: bool,
    phase: Phase,
    /// Whether anything is configured that a snapshot would override.
    has_boot_settings: bool,
    blueprint: Blueprint,
    metadata: Arc<Mutex<Store>>,
    mailbox: Mailbox,
    inbox: Receiver<Message>,
    /// Watches only the mailbox, so that devices stand still unless the VM is running.
    idle: Poller,
}

impl Control {
    pub fn new(options: Options) -> io::Result<Self> {
        let idle = Poller::new()?;
        let (messages, inbox) = channel();
        Ok(Self {
            id: options.id,
            boot_timer: options.boot_timer,
            phase: Phase::Configuring,
            has_boot_settings: false,
            blueprint: Blueprint::default(),
            metadata: Arc::new(Mutex::new(Store::new(options.metadata_limit))),
            mailbox: Mailbox { messages, bell: Bell::watched_by(&idle, 0)? },
            inbox,
            idle,
        })
    }

    pub fn mailbox(&self) -> Mailbox {
        self.mailbox.clone()
    }

    /// Works until the guest ends. Calls that come later are told so.
    pub fn run(mut self) -> Result<Halt, Box<dyn std::error::Error>> {
        let mut next_metrics = Instant::now() + metrics::PERIOD;
        loop {
            match &mut self.phase {
                Phase::Running(vm) => vm.turn(next_metrics)?,
                Phase::Configuring | Phase::Paused(_) => {
                    self.idle.wait(Some(next_metrics), drop)?
                }
            }
            while let Ok(message) = self.inbox.try_recv() {
                match message {
                    Message::Request(request, reply) => {
                        let outcome = self.handle(*request);
                        let fatal = outcome
                            .as_ref()
                            .err()
                            .filter(|error| matches!(error, Error::Load(_)))
                            .map(Error::to_string);
                        let _ = reply.send(outcome);
                        if let Some(cause) = fatal {
                            return Err(cause.into());
                        }
                    }
                    Message::Ended(ending) => {
                        // Other vCPUs may still run, and exiting stops them soonest.
                        std::mem::forget(self.phase);
                        return Ok(ending?);
                    }
                }
            }
            let now = Instant::now();
            if now >= next_metrics {
                next_metrics = now + metrics::PERIOD;
                metrics::flush();
            }
        }
    }

    pub fn handle(&mut self, request: Request) -> Reply {
        let started = !matches!(self.phase, Phase::Configuring);
        match request {
            Request::Configure(_) | Request::Start | Request::LoadSnapshot(_) if started => {
                return Err(Error::AlreadyStarted);
            }
            Request::Configure(setting) => self.configure(setting)?,
            Request::Start => self.start()?,
            Request::LoadSnapshot(request) => self.load_snapshot(&request)?,
            Request::Operate(operation) => return self.operate(operation),
            Request::Query(query) => return self.answer(&query).map(Some),
            Request::PutMetadata(document) => lock(&self.metadata).replace(document)?,
            Request::PatchMetadata(patch) => lock(&self.metadata).patch(patch)?,
        }
        Ok(None)
    }

    fn configure(&mut self, setting: Setting) -> Result<(), Error> {
        let blueprint = &mut self.blueprint;
        let is_output =
            matches!(setting, Setting::Logger(_) | Setting::Metrics(_) | Setting::Serial(_));
        match setting {
            Setting::Logger(config) => {
                let path = config.log_path.clone().unwrap_or_default();
                logger::configure(&config).map_err(cannot_open("log", &path))?;
            }
            Setting::Metrics(config) => {
                ensure!(!metrics::is_configured(), "metrics are already configured");
                metrics::configure(&config, &self.id)
                    .map_err(cannot_open("metrics file", &config.metrics_path))?;
            }
            Setting::Serial(config) => blueprint.set_console(config)?,
            Setting::Machine(config) => blueprint.set_machine(config)?,
            Setting::MachinePatch(patch) => {
                blueprint.set_machine(patch.applied_to(&blueprint.machine))?
            }
            Setting::Cpu(config) => blueprint.set_cpu(config)?,
            Setting::Boot(config) => blueprint.set_boot(config)?,
            Setting::Drive(config) => blueprint.put_drive(config)?,
            Setting::Nic(config) => blueprint.put_nic(config)?,
            Setting::Vsock(config) => blueprint.set_vsock(config)?,
            Setting::Entropy(config) => blueprint.entropy = Some(config),
            Setting::Balloon(config) => blueprint.set_balloon(config)?,
            Setting::Mmds(config) => blueprint.set_mmds(config, self.metadata.clone())?,
        }
        self.has_boot_settings |= !is_output;
        Ok(())
    }

    fn supervisor(&self) -> Supervisor<'_> {
        let mailbox = self.mailbox();
        let on_end = Box::new(move |ending| mailbox.post(Message::Ended(ending)));
        Supervisor { bell: &self.mailbox.bell, on_end }
    }

    fn start(&mut self) -> Result<(), Error> {
        let mut vm = Vm::boot(&self.blueprint, self.supervisor(), self.boot_timer)?;
        vm.resume();
        self.phase = Phase::Running(vm);
        log::debug!("the guest is running");
        // The first line carries the start-up times.
        metrics::flush();
        Ok(())
    }

    fn answer(&self, query: &Query) -> Result<Value, Error> {
        Ok(match query {
            Query::Instance => {
                let state = match self.phase {
                    Phase::Configuring => "Not started",
                    Phase::Running(_) => "Running",
                    Phase::Paused(_) => "Paused",
                };
                json!({"id": self.id, "state": state, "vmm_version": API_LEVEL, "app_name": "Firecracker"})
            }
            Query::Version => json!({"firecracker_version": API_LEVEL}),
            Query::Machine => json!(self.blueprint.machine),
            Query::Everything => json!(self.blueprint.describe()),
            Query::Balloon => {
                json!(self.blueprint.balloon.as_ref().ok_or_else(operations::no_balloon)?)
            }
            Query::Metadata => {
                lock(&self.metadata).document().cloned().unwrap_or_else(|| json!({}))
            }
        })
    }
}
