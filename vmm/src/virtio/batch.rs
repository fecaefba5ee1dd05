//! Receive chains that are taken together, so that one read can fill them all.

use super::{Buffers, Fault, Queue};

pub struct Batch {
    /// Each chain's head, and where its share of `room` ends.
    parts: Vec<(u16, usize)>,
    header_len: usize,
    /// Every chain's header, back to back.
    headers: Buffers,
    /// Every chain's space after its header.
    pub room: Buffers,
}

/// What a device needs of each chain.
#[derive(Clone, Copy)]
pub struct Shape {
    pub header_len: usize,
    /// At least 1.
    pub least_capacity: usize,
}

impl Batch {
    /// Takes chains until they have room for `len` bytes, or number `most`, or none is left.
    pub fn gather(queue: &mut Queue, shape: Shape, len: usize, most: usize) -> Result<Self, Fault> {
        // Linux's buffers are a little under a page each.
        let expected = len.div_ceil(3 << 10);
        let (mut parts, mut room) =
            (Vec::with_capacity(expected), Buffers::with_capacity(expected));
        let mut headers = Buffers::with_capacity(expected * shape.header_len.min(1));
        while room.len() < len && parts.len() < most {
            let (start, mut header_left) = (room.len(), shape.header_len);
            let head = queue.pop_with(|mut window, is_writable| {
                if is_writable && header_left > 0 {
                    let header = window.split_front(header_left);
                    header_left -= header.len();
                    headers.push(header);
                }
                if is_writable {
                    room.push(window);
                }
            })?;
            let Some(head) = head else { break };
            if room.len() - start < shape.least_capacity {
                return Err(Fault("a receive buffer is too small"));
            }
            parts.push((head, room.len()));
        }
        Ok(Self { parts, header_len: shape.header_len, headers, room })
    }

    pub fn count(&self) -> usize {
        self.parts.len()
    }

    /// How many chains hold the first `len` bytes. That is one even for none.
    pub fn count_for(&self, len: usize) -> usize {
        1 + self.parts.partition_point(|&(_, end)| end < len)
    }

    pub fn give_back(self, queue: &mut Queue) {
        queue.unpop(self.count());
    }

    /// Hands the driver the chains that hold the first `len` bytes, and gives back the others.
    /// `fill_header` is to write each one's header, given its share of the bytes.
    pub fn deliver(
        mut self,
        queue: &mut Queue,
        len: usize,
        mut fill_header: impl FnMut(&mut Buffers, usize),
    ) {
        let used = self.count_for(len);
        queue.unpop(self.count() - used);
        let mut start = 0;
        queue.complete_together(self.parts[..used].iter().map(|&(head, end)| {
            let share = end.min(len) - std::mem::replace(&mut start, end);
            fill_header(&mut self.headers, share);
            (head, self.header_len + share)
        }));
    }
}
