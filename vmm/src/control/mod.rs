//! The main thread's loop, which owns the VM, serves its devices, and carries out requests one at a
//! time.
//!
//! Requests come from the API thread through a [`Mailbox`], or directly from the command line and
//! the config file.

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
use crate::bus::{ShutdownReason, lock};
use crate::config::ensure;
use crate::event_loop::EventFd;
use crate::mmds::Store;
use crate::report::{logger, metrics};
use crate::resources::{VmResources, cannot_open};
use crate::vm::{ControlHandle, StopResult, Vm};

/// The release of Firecracker whose API this VMM implements.
pub const API_LEVEL: &str = "1.13.0";

enum Phase {
    Configuring,
    Running(Vm),
    Paused(Vm),
}

enum Message {
    Request(Box<Request>, Sender<Reply>),
    Ended(StopResult),
}

/// The channel through which other threads send messages to the main thread and wake it.
#[derive(Clone)]
pub struct Mailbox {
    messages: Sender<Message>,
    event_fd: Arc<EventFd>,
}

impl Mailbox {
    /// Sends a request to the main thread, and waits for its reply.
    pub fn call(&self, request: Request) -> Reply {
        let (reply, reply_receiver) = channel();
        self.post(Message::Request(request.into(), reply));
        reply_receiver.recv().unwrap_or(Err(Error::Ended))
    }

    fn post(&self, message: Message) {
        // Nobody listens once the VM has ended.
        let _ = self.messages.send(message);
        self.event_fd.signal();
    }
}

/// The settings of a [`Control`] that come from the command line.
pub struct Options {
    pub id: String,
    pub boot_timer: bool,
    pub metadata_limit: usize,
}

/// The state of the main thread: the VM's configuration and, once it has started, the VM.
pub struct Control {
    id: String,
    boot_timer: bool,
    phase: Phase,
    /// Whether anything is configured that a snapshot would override.
    has_boot_settings: bool,
    resources: VmResources,
    metadata: Arc<Mutex<Store>>,
    mailbox: Mailbox,
    inbox: Receiver<Message>,
}

impl Control {
    /// Creates a controller that has no VM yet.
    pub fn new(options: Options) -> io::Result<Self> {
        let (messages, inbox) = channel();
        Ok(Self {
            id: options.id,
            boot_timer: options.boot_timer,
            phase: Phase::Configuring,
            has_boot_settings: false,
            resources: VmResources::default(),
            metadata: Arc::new(Mutex::new(Store::new(options.metadata_limit))),
            mailbox: Mailbox { messages, event_fd: Arc::new(EventFd::new()?) },
            inbox,
        })
    }

    /// Returns a mailbox for another thread.
    pub fn mailbox(&self) -> Mailbox {
        self.mailbox.clone()
    }

    /// Serves devices and requests until the guest ends. Later calls to the mailbox get
    /// [`Error::Ended`].
    pub fn run(mut self) -> Result<ShutdownReason, Box<dyn std::error::Error>> {
        let mut next_metrics = Instant::now() + metrics::PERIOD;
        loop {
            let mut received = None;
            // Without metrics to write, an idle VMM never wakes.
            let deadline = metrics::is_configured().then_some(next_metrics);
            match (&mut self.phase, deadline) {
                (Phase::Running(vm), _) => vm.run_once(deadline)?,
                // The event loop does not run, so the devices do nothing.
                (Phase::Configuring | Phase::Paused(_), Some(deadline)) => {
                    let timeout = deadline.saturating_duration_since(Instant::now());
                    received = self.inbox.recv_timeout(timeout).ok();
                }
                (Phase::Configuring | Phase::Paused(_), None) => received = self.inbox.recv().ok(),
            }
            while let Some(message) = received.take().or_else(|| self.inbox.try_recv().ok()) {
                match message {
                    Message::Request(request, reply) => {
                        let outcome = self.handle(*request);
                        let fatal = match &outcome {
                            Err(error @ Error::Load(_)) => Some(error.to_string()),
                            _ => None,
                        };
                        let _ = reply.send(outcome);
                        if let Some(cause) = fatal {
                            return Err(cause.into());
                        }
                    }
                    Message::Ended(stop_result) => {
                        // Other vCPUs may still run, and exiting stops them soonest.
                        std::mem::forget(self.phase);
                        return Ok(stop_result?);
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

    /// Carries out one request, if it is legal in the VM's present phase.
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
        let resources = &mut self.resources;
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
            Setting::Serial(config) => resources.set_console(config)?,
            Setting::Machine(config) => resources.set_machine(config)?,
            Setting::MachinePatch(patch) => {
                resources.set_machine(patch.applied_to(&resources.machine))?
            }
            Setting::Cpu(config) => resources.set_cpu(config)?,
            Setting::Boot(config) => resources.set_boot(config)?,
            Setting::Drive(config) => resources.put_drive(config)?,
            Setting::Nic(config) => resources.put_nic(config)?,
            Setting::Vsock(config) => resources.set_vsock(config)?,
            Setting::Entropy(config) => resources.entropy = Some(config),
            Setting::Balloon(config) => resources.set_balloon(config)?,
            Setting::Mmds(config) => resources.set_mmds(config, self.metadata.clone())?,
        }
        self.has_boot_settings |= !is_output;
        Ok(())
    }

    fn control_handle(&self) -> ControlHandle<'_> {
        let mailbox = self.mailbox();
        let on_end = Box::new(move |stop_result| mailbox.post(Message::Ended(stop_result)));
        ControlHandle { event_fd: &self.mailbox.event_fd, on_end }
    }

    fn start(&mut self) -> Result<(), Error> {
        let mut vm = Vm::boot(&self.resources, self.control_handle(), self.boot_timer)?;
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
            Query::Machine => json!(self.resources.machine),
            Query::VmConfig => json!(self.resources.describe()),
            Query::Balloon => {
                json!(self.resources.balloon.as_ref().ok_or_else(operations::no_balloon)?)
            }
            Query::Metadata => {
                lock(&self.metadata).document().cloned().unwrap_or_else(|| json!({}))
            }
        })
    }
}
