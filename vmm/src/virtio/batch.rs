//! Receive chains that are taken together, so that one read can fill them all.

use super::{Buffers, Fault, Queue};

pub struct Batch {
    parts: Vec<Part>,
    /// Every chain's space, after any header of its own.
    pub room: Buffers,
}

struct Part {
    head: u16,
    header: Buffers,
    capacity: usize,
}

/// What a device needs of each chain.
#[derive(Clone, Copy)]
pub struct Shape {
    pub header_len: usize,
    pub least_capacity: usize,
}

impl Batch {
    /// Takes chains until they have room for `len` bytes, or number `most`, or none is left.
    pub fn gather(queue: &mut Queue, shape: Shape, len: usize, most: usize) -> Result<Self, Fault> {
        let mut batch =
            Self { parts: Vec::with_capacity(len.div_ceil(3 << 10)), room: Buffers::default() };
        while batch.room.len() < len
            && batch.parts.len() < most
            && let Some(mut chain) = queue.pop()?
        {
            let header = chain.writable.split_front(shape.header_len)?;
            let capacity = chain.writable.len();
            if capacity < shape.least_capacity {
                return Err(Fault("a receive buffer is too small"));
            }
            batch.room.append(&chain.writable);
            batch.parts.push(Part { head: chain.head, header, capacity });
        }
        Ok(batch)
    }

    pub fn count(&self) -> usize {
        self.parts.len()
    }

    /// How many chains hold the first `len` bytes. That is one even for none.
    pub fn count_for(&self, len: usize) -> usize {
        let ends = self.parts.iter().scan(0, |end, part| {
            *end += part.capacity;
            Some(*end)
        });
        1 + ends.take_while(|&end| end < len).count()
    }

    pub fn give_back(self, queue: &mut Queue) {
        queue.unpop(self.count());
    }

    /// Hands the driver the chains that hold the first `len` bytes, and gives back the others.
    /// `fill_header` gets each one's header and its share of the bytes.
    pub fn deliver(
        mut self,
        queue: &mut Queue,
        mut len: usize,
        mut fill_header: impl FnMut(&mut Buffers, usize),
    ) {
        let used = self.count_for(len);
        queue.unpop(self.count() - used);
        queue.complete_together(self.parts[..used].iter_mut().map(|part| {
            let (header_len, share) = (part.header.len(), part.capacity.min(len));
            len -= share;
            fill_header(&mut part.header, share);
            (part.head, header_len + share)
        }));
    }
}
