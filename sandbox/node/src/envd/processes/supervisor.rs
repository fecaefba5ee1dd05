//! The task that moves one command's output from its guest to its backlog, and sends receipts back.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use bellglass_agent_client::{Events, Piece};
use bellglass_core::clock::until;
use bellglass_protocol::{Control, Exit, Receipt};
use bellglass_sandbox::Denials;
use hyper::StatusCode;
use hyper::body::Bytes;
use serde_json::json;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep};

use super::Process;
use super::backlog::Chunk;
use crate::envd::connect::frame;
use crate::error::{ApiError, ApiResult};
use crate::running::RunningSandbox;

/// How long a command is held back for a client that a pause or a crash has cut off. After that it
/// runs on as any command without a client does, since it may be a server that nobody reads.
const RETURN_LIMIT: Duration = Duration::from_secs(60);

pub struct Supervisor {
    pub live: Arc<RunningSandbox>,
    pub process: Arc<Process>,
    pub events: Events,
    pub denials: Denials,
    /// The time that the command has left.
    pub time_limit: Option<Duration>,
    /// Whether it exited under an earlier host, so that only its output is left.
    pub has_exited: bool,
    pub place: Option<OwnedSemaphorePermit>,
}

impl Supervisor {
    /// Runs until the command has ended and been forgotten, or its sandbox is paused or killed.
    pub async fn run(mut self) {
        let (live, process) = (self.live.clone(), self.process.clone());
        let is_kept = self.events.is_kept();
        let send_receipts = async {
            let mut receipt = Receipt { has_client: true, ..Receipt::default() };
            loop {
                receipt = process.backlog.next_receipt(receipt).await;
                process.controls.send(Control::Acknowledge(receipt));
            }
        };
        let await_client = async {
            sleep(RETURN_LIMIT).await;
            process.backlog.stop_awaiting();
            pending().await
        };
        let outcome = tokio::select! {
            outcome = self.follow() => outcome,
            never = send_receipts, if is_kept => never,
            never = await_client, if process.backlog.awaits_client() => never,
            () = live.ended() => Err(ApiError::gone()),
        };
        if let Err(problem) = outcome {
            process.handover.leave(live.context().log.id(), process.id);
            process.backlog.stop_awaiting();
            process.backlog.finish(Err(problem));
            live.processes.forget_oldest_unheard();
        }
    }

    async fn follow(&mut self) -> ApiResult<()> {
        let (process, has_exited) = (self.process.clone(), self.has_exited);
        let mut is_late = has_exited && self.time_limit == Some(Duration::ZERO);
        let deadline = self.time_limit.filter(|_| !has_exited).map(|limit| Instant::now() + limit);
        // The guest's own limit would also end what the command leaves running, such as a server.
        let enforce_limit = async {
            until(deadline).await;
            is_late = true;
            process.controls.send(Control::Kill);
            pending().await
        };
        let exit = tokio::select! { exit = self.pump() => exit?, never = enforce_limit => never };
        process.backlog.finish(if is_late { Err(too_late()) } else { ending(exit, &self.events) });

        // A command whose client is awaited is not among those that may be forgotten unheard.
        if process.backlog.awaits_client() {
            process.backlog.no_longer_awaiting().await;
        }
        self.place = None;
        self.live.processes.forget_oldest_unheard();
        if self.events.is_kept() {
            process.backlog.forgotten().await;
            self.events.forget().await;
        }
        Ok(())
    }

    async fn pump(&mut self) -> ApiResult<Exit> {
        let backlog = &self.process.backlog;
        loop {
            backlog.room().await;
            let chunk = tokio::select! {
                biased;
                Some(line) = self.denials.next() => self.process.notice(&line),
                piece = self.events.next_piece() => {
                    match piece.map_err(|error| self.live.problem(error))? {
                        Piece::Output { stream, bytes, end } => {
                            Chunk { stream, bytes: bytes.into_boxed_slice().into(), end }
                        }
                        Piece::Exited(exit) => return Ok(exit),
                    }
                }
            };
            backlog.push(chunk);
        }
    }
}

fn ending(exit: Exit, events: &Events) -> ApiResult<Bytes> {
    let (code, mut status) = match exit {
        Exit::Code(code) => (code.into(), format!("exit status {code}")),
        Exit::Signal(signal) => (-1, format!("signal: {signal}")),
        Exit::TimedOut => return Err(too_late()),
    };
    status.extend(
        events.limits_reached().iter().map(|limit| format!(", after it reached its {limit} limit")),
    );
    let end = json!({ "exitCode": code, "exited": code >= 0, "status": status, "error": (code != 0).then_some(&status) });
    Ok(frame(&json!({ "event": { "end": end } })))
}

fn too_late() -> ApiError {
    ApiError::new(StatusCode::REQUEST_TIMEOUT, "the command reached its time limit")
}
