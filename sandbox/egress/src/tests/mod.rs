//! The whole crate, as a guest and the world's servers see it.

mod basics;
