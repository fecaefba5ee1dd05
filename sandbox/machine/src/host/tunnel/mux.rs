//! The connections at one end of a tunnel. Each has a window, so none can hold up another.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use bellglass_protocol::MAX_CHUNK;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::Frame;

/// How many of a connection's bytes may be on their way in each direction.
const WINDOW: usize = 8 * MAX_CHUNK;

/// The table of the open connections at one end.
pub struct Mux {
    channels: HashMap<u32, Channel>,
    outbox: mpsc::Sender<Frame>,
}

/// Dropping it closes the connection, once what has arrived is written.
struct Channel {
    arrivals: mpsc::UnboundedSender<Arrival>,
    room_here: Arc<Semaphore>,
    room_there: Arc<Semaphore>,
}

/// Bytes, and the room that they take.
type Arrival = (Vec<u8>, OwnedSemaphorePermit);

impl Drop for Channel {
    fn drop(&mut self) {
        self.room_there.close();
    }
}

impl Mux {
    /// Makes an empty table, whose connections send their frames to `outbox`.
    pub fn new(outbox: mpsc::Sender<Frame>) -> Self {
        Self { channels: HashMap::new(), outbox }
    }

    /// Does not wait for `dial`, since a paused guest answers none.
    pub fn plug<S: AsyncRead + AsyncWrite + Send>(
        &mut self,
        id: u32,
        dial: impl Future<Output = Result<S>> + Send + 'static,
    ) {
        let [room_here, room_there] = [(); 2].map(|()| Arc::new(Semaphore::new(WINDOW)));
        let (arrivals, arrived) = mpsc::unbounded_channel();
        let (room, outbox) = (room_there.clone(), self.outbox.clone());
        tokio::spawn(async move {
            let Ok((reader, writer)) = dial.await.map(tokio::io::split) else {
                return drop(outbox.send(Frame::Close(id)).await);
            };
            tokio::select! {
                () = send(id, reader, &room, &outbox) => {}
                () = receive(id, writer, arrived, &outbox) => {}
            }
        });
        self.channels.retain(|_, channel| !channel.arrivals.is_closed());
        self.channels.insert(id, Channel { arrivals, room_here, room_there });
    }

    /// Returns the frame if it is not for a connection.
    pub fn deliver(&mut self, frame: Frame) -> Result<Option<Frame>> {
        match frame {
            Frame::Data(id, bytes) => {
                let Some(channel) = self.channels.get(&id) else { return Ok(None) };
                let room =
                    channel.room_here.clone().try_acquire_many_owned(bytes.len().try_into()?);
                let room = room.context("the tunnel's other end overran a window")?;
                let _ = channel.arrivals.send((bytes, room));
            }
            Frame::Room(id, len) => {
                let Some(channel) = self.channels.get(&id) else { return Ok(None) };
                channel.room_there.add_permits(len.min(WINDOW));
            }
            Frame::Close(id) => drop(self.channels.remove(&id)),
            other => return Ok(Some(other)),
        }
        Ok(None)
    }
}

async fn send(
    id: u32,
    mut reader: impl AsyncRead + Unpin,
    room: &Semaphore,
    outbox: &mpsc::Sender<Frame>,
) {
    let mut buffer = vec![0; MAX_CHUNK];
    while let Ok(len @ 1..) = reader.read(&mut buffer).await {
        // Once the other side has closed, a writer here must still get round to reading.
        if let Ok(room) = room.acquire_many(u32::try_from(len).expect("a chunk is small")).await {
            room.forget();
            let _ = outbox.send(Frame::Data(id, buffer[..len].to_vec())).await;
        }
    }
    let _ = outbox.send(Frame::Close(id)).await;
}

async fn receive(
    id: u32,
    mut writer: impl AsyncWrite + Unpin,
    mut arrived: mpsc::UnboundedReceiver<Arrival>,
    outbox: &mpsc::Sender<Frame>,
) {
    let mut freed = 0;
    while let Some((bytes, room)) = arrived.recv().await {
        // This side may have closed with input unread, and its last words must get through.
        let _ = writer.write_all(&bytes).await;
        drop(room);
        freed += bytes.len();
        if freed >= WINDOW / 2 {
            let _ = outbox.send(Frame::Room(id, std::mem::take(&mut freed))).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::ready;
    use std::time::Duration;

    use tokio::io::{DuplexStream, duplex};
    use tokio::time::timeout;

    use super::*;

    /// Two switchboards back to back, and for each the streams of its two connections.
    fn joined() -> [[DuplexStream; 2]; 2] {
        let [(to_far, from_near), (to_near, from_far)] = [(); 2].map(|()| mpsc::channel(1));
        [(to_far, from_far), (to_near, from_near)].map(|(outbox, mut inbox)| {
            let mut mux = Mux::new(outbox);
            let streams = [0, 1].map(|id| {
                let (ours, theirs) = duplex(MAX_CHUNK);
                mux.plug(id, ready(Ok(theirs)));
                ours
            });
            tokio::spawn(async move {
                while let Some(frame) = inbox.recv().await {
                    mux.deliver(frame).unwrap();
                }
            });
            streams
        })
    }

    #[tokio::test(start_paused = true)]
    async fn an_unread_connection_holds_up_only_its_writer_and_loses_nothing() {
        const LIMIT: Duration = Duration::from_secs(60);
        let [[mut flooded, mut asker], [mut flooder, mut answerer]] = joined();
        let flood = Vec::from_iter((0..=250).cycle().take(4 * WINDOW));
        let bytes = flood.clone();
        let mut flooding = tokio::spawn(async move { flooder.write_all(&bytes).await.unwrap() });
        assert!(timeout(LIMIT, &mut flooding).await.is_err());

        answerer.write_u8(7).await.unwrap();
        assert_eq!(timeout(LIMIT, asker.read_u8()).await.unwrap().unwrap(), 7);
        let mut received = Vec::new();
        timeout(LIMIT, flooded.read_to_end(&mut received)).await.unwrap().unwrap();
        assert!(received == flood);
    }
}
