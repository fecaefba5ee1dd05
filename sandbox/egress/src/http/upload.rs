//! Carries a request's body to the server. Each piece is checked for placeholders and passed on as
//! it arrives.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bellglass_model_calls::{CallRecorder, Prompt};
use bytes::Bytes;
use hyper::Request;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::header::HOST;

use super::session::{Admitted, Polled, Session, StopSignal};
use crate::connection::Connection;
use crate::stop::StopReason;

type Check = Box<dyn FnMut(&[u8]) -> Result<(), StopReason> + Send>;

/// A request's body on its way to the server.
pub struct Upload {
    inner: Incoming,
    check: Check,
    stop: StopSignal,
    /// The copy of the body that is kept for a model call's record.
    prompt: Option<Prompt>,
    /// Whether trailers are passed on. Trailers are headers that no rule has been applied to, so a
    /// host with such rules gets none.
    passes_trailers: bool,
}

impl Session {
    /// Records the use of a request's secrets, and returns the request that the server gets.
    pub async fn release(
        &self,
        admitted: Admitted,
    ) -> io::Result<(Request<Upload>, Option<CallRecorder>)> {
        let Connection { state, id, target, verdict, .. } = &self.connection;
        let Admitted { request, path, uses } = admitted;
        state.log.write_all(uses).map_err(io::Error::other)?;
        state.log.wait_for_disk().await.map_err(io::Error::other)?;
        let call = verdict.model_api.then(|| {
            let host = target.host.to_string();
            CallRecorder::begin(state.log.clone(), &state.model_budget, *id, host, path)
        });
        Ok((request.map(|body| Upload::new(body, self, call.as_ref())), call))
    }
}

impl Upload {
    fn new(inner: Incoming, session: &Session, call: Option<&CallRecorder>) -> Self {
        Self {
            inner,
            check: Box::new(session.connection.leak_check(session.is_tls)),
            stop: session.stop.clone(),
            prompt: call.map(CallRecorder::prompt),
            passes_trailers: !session.connection.verdict.must_inspect,
        }
    }

    /// Checks one frame for placeholders, and removes `Host` from trailers.
    fn check(&mut self, frame: &mut Frame<Bytes>) -> Result<(), StopReason> {
        if let Some(data) = frame.data_ref() {
            (self.check)(data)?;
            if let Some(prompt) = &self.prompt {
                prompt.push(data);
            }
        }
        if let Some(trailers) = frame.trailers_mut() {
            trailers.remove(HOST);
            for (name, value) in &*trailers {
                (self.check)(&[name.as_str().as_bytes(), value.as_bytes()].join(&b':'))?;
            }
        }
        Ok(())
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Polled {
        let frame = ready!(Pin::new(&mut self.inner).poll_frame(cx)).transpose();
        let frame = frame.map_err(io::Error::other)?;
        let Some(mut frame) = frame.filter(|frame| frame.is_data() || self.passes_trailers) else {
            return Poll::Ready(None);
        };
        self.check(&mut frame).map_err(|stop| self.stop.raise(stop))?;
        Poll::Ready(Some(Ok(frame)))
    }

    fn is_end_stream(&self) -> bool {
        self.inner.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.size_hint()
    }
}
