//! Feeds a multipart form to its parser, one part of the body at a time.
//!
//! The parser keeps all that its stream offers, needed or not. Given the body itself, it would come
//! to hold most of a form of many files.

use std::io;
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use http_body_util::BodyDataStream;
use hyper::body::Bytes;
use multer::Multipart;
use tokio::sync::mpsc;
use tokio::task::coop::unconstrained;

use crate::body::{AnyBody, Streamed, in_time, next_part};
use crate::error::{ApiError, ApiResult};

/// The most that the parser may need for one step, and so the longest head of a field.
const LONGEST_STEP: usize = 128 << 10;

/// Stands between a request's body and the parser of its form.
pub struct FormFeeder {
    body: AnyBody,
    /// It is dropped at the end of the body, which ends the parser's stream.
    parser: Option<mpsc::Sender<io::Result<Bytes>>>,
}

impl FormFeeder {
    /// Gives a feeder and its parser, each of whose steps must be run by [`FormFeeder::run`].
    pub fn new(body: AnyBody, boundary: String) -> (Self, Multipart<'static>) {
        let (parser, parts) = mpsc::channel(1);
        let form = Multipart::new(BodyDataStream::new(Streamed(parts)), boundary);
        (Self { body, parser: Some(parser) }, form)
    }

    /// Runs one step of the parser, and reads more of the body only while the step cannot end.
    pub async fn run<T>(&mut self, step: impl Future<Output = multer::Result<T>>) -> ApiResult<T> {
        let unreadable = |why: String| ApiError::invalid(format!("the form cannot be read: {why}"));
        // Unconstrained, the step is pending only when it needs more of the body.
        let (mut step, mut fed) = (pin!(unconstrained(step)), 0);
        in_time(async {
            loop {
                let polled = step.as_mut().poll(&mut Context::from_waker(Waker::noop()));
                if let Poll::Ready(outcome) = polled {
                    return outcome.map_err(|error| unreadable(error.to_string()));
                }
                if fed > LONGEST_STEP {
                    return Err(unreadable(format!("a field's head is over {LONGEST_STEP} bytes")));
                }
                let Some(parser) = &self.parser else {
                    return Err(unreadable("it ends too early".to_owned()));
                };
                match next_part(&mut self.body).await? {
                    Some(part) => {
                        fed += part.len();
                        let _ = parser.send(Ok(part)).await;
                    }
                    None => self.parser = None,
                }
            }
        })
        .await
    }
}
