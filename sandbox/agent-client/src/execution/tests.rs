//! Tests commands against a mock guest that lies, stalls or vanishes.

use bellglass_protocol::{Failure, FailureKind};
use tokio::io::DuplexStream;
use tokio::sync::watch;

use super::*;

const STARTED: Event = Event::Started { id: 1, pid: 2 };

struct Guest {
    stream: DuplexStream,
    announce: watch::Sender<Option<String>>,
}

impl Guest {
    async fn say(&mut self, event: Event) {
        self.stream.write_all(&encode(&event).unwrap()).await.unwrap();
    }
}

async fn start(time_limit: Option<Duration>, answer: Event) -> (Result<Execution>, Guest) {
    let (ours, stream) = tokio::io::duplex(4 * INPUT_WINDOW);
    let (announce, exit_watch) = ExitWatch::channel();
    let mut guest = Guest { stream, announce };
    guest.say(answer).await;
    let exec = Exec { time_limit, ..Exec::new(["true"]) };
    (Execution::start(Connection::new(ours), exec, exit_watch).await, guest)
}

#[tokio::test]
async fn a_refusal_keeps_its_kind_and_loses_its_escapes() {
    let refusal = Failure::new(FailureKind::NotFound, "no\x1b[2J such\x07 program");
    let (execution, _guest) = start(None, Event::Failed(refusal)).await;
    let failure: Failure = execution.err().unwrap().downcast().unwrap();
    assert_eq!(failure, Failure::new(FailureKind::NotFound, "no such program"));
}

#[tokio::test(start_paused = true)]
async fn the_time_limit_holds_when_the_guest_is_silent() {
    let (execution, _guest) = start(Some(Duration::from_secs(5)), STARTED).await;
    assert_eq!(execution.unwrap().output(b"").await.unwrap().exit, Exit::TimedOut);
}

#[tokio::test(start_paused = true)]
async fn the_time_limit_holds_when_the_guest_keeps_talking() {
    let (execution, mut guest) = start(Some(Duration::from_secs(5)), STARTED).await;
    guest.say(Event::Stdout(b"more".to_vec())).await;
    tokio::time::advance(Duration::from_secs(60)).await;
    assert_eq!(execution.unwrap().events.next().await.unwrap(), Progress::Exited(Exit::TimedOut));
}

#[tokio::test(start_paused = true)]
async fn forged_acknowledgements_do_not_widen_the_window() {
    let (execution, mut guest) = start(None, STARTED).await;
    let Execution { stdin, mut events, .. } = execution.unwrap();
    guest.say(Event::InputTaken(u32::MAX)).await;
    guest.say(Event::Stdout(b"so".to_vec())).await;
    events.next().await.unwrap();

    let moment = Duration::from_secs(1);
    assert!(timeout(moment, stdin.write(&vec![0; INPUT_WINDOW])).await.is_ok());
    assert!(timeout(moment, stdin.write(&[0])).await.is_err());
}

#[tokio::test]
async fn a_broken_connection_is_explained_by_the_machines_end() {
    let (execution, Guest { stream, announce }) = start(None, STARTED).await;
    drop(stream);
    announce.send_replace(Some("the guest kernel panicked".to_owned()));
    let error = execution.unwrap().output(b"").await.unwrap_err();
    assert_eq!(error.to_string(), "the guest kernel panicked");
}

#[tokio::test]
async fn an_event_out_of_turn_is_an_error() {
    let (execution, mut guest) = start(None, STARTED).await;
    guest.say(STARTED).await;
    let error = execution.unwrap().output(b"").await.unwrap_err();
    assert!(error.to_string().contains("out of turn"), "{error}");
}

#[tokio::test]
async fn an_oversized_frame_is_an_error() {
    let (execution, mut guest) = start(None, STARTED).await;
    guest.stream.write_all(&[1, 0xff, 0xff, 0xff, 0xff]).await.unwrap();
    let error = execution.unwrap().output(b"").await.unwrap_err();
    assert!(error.to_string().contains("limit"), "{error}");
}
