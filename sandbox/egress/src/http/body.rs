//! Bodies on their way through. Each piece is passed on as soon as it has arrived.

use std::io::{self, Write};
use std::mem;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use flate2::write::MultiGzDecoder;
use hyper::Response;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::ext::ReasonPhrase;
use hyper::header::{CONTENT_ENCODING, CONTENT_LENGTH, HeaderMap, HeaderValue};

use super::request::is_just_chunked;
use crate::gate::Stop;
use crate::model::{Call, Prompt};
use crate::{Redacting, lock};

type Polled = Poll<Option<io::Result<Frame<Bytes>>>>;
type Check = Box<dyn FnMut(&[u8]) -> Result<(), Stop> + Send>;

/// The guest's.
pub struct Upload {
    inner: Incoming,
    check: Check,
    /// Gets the check's verdict.
    stop: Arc<Mutex<Option<Stop>>>,
    prompt: Option<Prompt>,
}

impl Upload {
    pub fn new(
        inner: Incoming,
        check: impl FnMut(&[u8]) -> Result<(), Stop> + Send + 'static,
        stop: Arc<Mutex<Option<Stop>>>,
        call: Option<&Call>,
    ) -> Self {
        Self { inner, check: Box::new(check), stop, prompt: call.map(Call::prompt) }
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Polled {
        let Some(frame) = ready!(Pin::new(&mut self.inner).poll_frame(cx)) else {
            return Poll::Ready(None);
        };
        // Trailers are headers that nothing has checked.
        let Ok(data) = frame.map_err(io::Error::other)?.into_data() else {
            return Poll::Ready(None);
        };
        if let Err(stop) = (self.check)(&data) {
            *lock(&self.stop) = Some(stop);
            return Poll::Ready(Some(Err(io::ErrorKind::PermissionDenied.into())));
        }
        if let Some(prompt) = &self.prompt {
            prompt.push(&data);
        }
        Poll::Ready(Some(Ok(Frame::data(data))))
    }

    fn is_end_stream(&self) -> bool {
        self.inner.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.size_hint()
    }
}

/// The server's.
pub struct Reply {
    inner: Incoming,
    /// With the input that it has not yet taken.
    gunzip: Option<(MultiGzDecoder<Vec<u8>>, Bytes)>,
    scrub: Option<Redacting>,
    call: Option<Call>,
    trailers: Option<HeaderMap>,
    has_ended: bool,
}

impl Reply {
    /// Refuses a reply that is to be scrubbed and cannot be read.
    pub fn filter(
        response: Response<Incoming>,
        scrubber: impl Fn() -> Option<Redacting>,
        mut call: Option<Call>,
    ) -> Result<Response<Self>, String> {
        let ((mut head, inner), mut scrub) = (response.into_parts(), scrubber());
        let encodings = Vec::from_iter(
            head.headers
                .get_all(CONTENT_ENCODING)
                .iter()
                .map(|it| it.as_bytes().to_ascii_lowercase()),
        );
        let encoding = encodings.join(&b',');
        let is_read = (scrub.is_some() || call.is_some()) && !inner.is_end_stream();
        let is_gzip = is_read && matches!(&encoding[..], b"gzip" | b"x-gzip");
        let is_plain = matches!(&encoding[..], b"" | b"identity");
        if is_gzip {
            head.headers.remove(CONTENT_ENCODING);
            head.headers.remove(CONTENT_LENGTH);
        }
        if let Some(call) = &mut call {
            call.replied(&head);
        }
        if let Some(scrub) = &mut scrub {
            if is_read && !((is_plain || is_gzip) && is_just_chunked(&head.headers)) {
                return Err("the reply has an encoding that was not asked for, and cannot be checked for secrets".into());
            }
            head.extensions.remove::<ReasonPhrase>();
            scrub_headers(&mut head.headers, scrub);
        }
        let gunzip = is_gzip.then(|| (MultiGzDecoder::new(Vec::new()), Bytes::new()));
        let reply = Self { inner, gunzip, scrub, call, trailers: None, has_ended: false };
        Ok(Response::from_parts(head, reply))
    }

    /// The next piece, unpacked. However well it was packed, it is small.
    fn poll_plain(&mut self, cx: &mut Context) -> Poll<io::Result<Option<Bytes>>> {
        loop {
            if let Some((decoder, input)) =
                self.gunzip.as_mut().filter(|(_, input)| !input.is_empty())
            {
                match decoder.write(&input[..input.len().min(512)])? {
                    0 => return Poll::Ready(Err(io::Error::other("the reply is not gzip"))),
                    len => input.advance(len),
                }
                decoder.flush()?;
                return Poll::Ready(Ok(Some(mem::take(decoder.get_mut()).into())));
            }
            let Some(frame) = ready!(Pin::new(&mut self.inner).poll_frame(cx)) else {
                let rest = self.gunzip.take().map(|(decoder, _)| decoder.finish()).transpose()?;
                return Poll::Ready(Ok(rest.map(Into::into)));
            };
            match (frame.map_err(io::Error::other)?.into_data(), &mut self.gunzip) {
                (Ok(data), Some((_, input))) => *input = data,
                (Ok(data), None) => return Poll::Ready(Ok(Some(data))),
                (Err(frame), _) => self.trailers = frame.into_trailers().ok(),
            }
        }
    }
}

impl Body for Reply {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Polled {
        let this = &mut *self;
        while !this.has_ended {
            let plain = ready!(this.poll_plain(cx))?;
            this.has_ended =
                plain.is_none() || (this.inner.is_end_stream() && this.gunzip.is_none());
            let mut data = plain.unwrap_or_default();
            if let Some(scrub) = &mut this.scrub {
                let mut scrubbed = scrub.push(&data);
                scrubbed.extend(if this.has_ended { scrub.finish() } else { Vec::new() });
                data = scrubbed.into();
            }
            if let Some(call) = &mut this.call {
                call.push(&data);
            }
            if let Some(call) = this.call.take_if(|_| this.has_ended) {
                call.finish();
            }
            if !data.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(data))));
            }
        }
        let Some(mut trailers) = this.trailers.take() else { return Poll::Ready(None) };
        this.scrub.iter_mut().for_each(|scrub| scrub_headers(&mut trailers, scrub));
        Poll::Ready(Some(Ok(Frame::trailers(trailers))))
    }

    fn size_hint(&self) -> SizeHint {
        // Scrubbing keeps the length.
        if self.gunzip.is_some() { SizeHint::default() } else { self.inner.size_hint() }
    }
}

fn scrub_headers(headers: &mut HeaderMap, scrub: &mut Redacting) {
    for value in headers.values_mut() {
        let scrubbed = [scrub.push(value.as_bytes()), scrub.finish()].concat();
        *value = HeaderValue::from_bytes(&scrubbed).expect("stars are fit for a header");
    }
}
