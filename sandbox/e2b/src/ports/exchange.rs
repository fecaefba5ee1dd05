//! Makes one HTTP request to a port of the guest's.

use std::error::Error;

use bellglass_http::{ApiError, LONGEST_HEAD};
use bellglass_node::RunningSandbox;
use bellglass_protocol::Failure;
use hyper::StatusCode;
use hyper::body::{Body, Incoming};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;

/// Why a port gave no answer.
pub enum Unanswered {
    /// Nothing listens on this port.
    Closed(u16),
    Failed(ApiError),
}

impl From<Unanswered> for ApiError {
    fn from(unanswered: Unanswered) -> Self {
        match unanswered {
            // The SDKs look for the last four words.
            Unanswered::Closed(port) => {
                bad_gateway(format!("the sandbox is running, but on {port} the port is not open"))
            }
            Unanswered::Failed(error) => error,
        }
    }
}

/// Makes one request on a connection of its own. Putting it on record is for the caller, and so is
/// any limit on the answer's time and size.
pub async fn exchange<B>(
    live: &RunningSandbox,
    port: u16,
    request: hyper::Request<B>,
) -> Result<hyper::Response<Incoming>, Unanswered>
where
    B: Body<Data: Send, Error: Into<Box<dyn Error + Send + Sync>>> + Send + 'static,
{
    let stream = live.guest.dial(port).await.map_err(|error| match error.is::<Failure>() {
        true => Unanswered::Closed(port),
        false => Unanswered::Failed(live.classify(error).into()),
    })?;
    let broken = |error| {
        Unanswered::Failed(bad_gateway(format!("port {port} gave no answer in HTTP: {error}")))
    };
    let (mut sender, connection) = http1::Builder::new()
        .max_buf_size(LONGEST_HEAD)
        .handshake(TokioIo::new(stream))
        .await
        .map_err(broken)?;
    tokio::spawn(connection.with_upgrades());
    sender.send_request(request).await.map_err(broken)
}

/// Returns the error for a port that gave no usable answer.
pub fn bad_gateway(message: String) -> ApiError {
    ApiError::new(StatusCode::BAD_GATEWAY, message)
}
