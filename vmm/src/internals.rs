//! What the fuzz targets reach into.

pub use crate::api::{routes, server};
pub use crate::bus::Registers;
pub use crate::cli::parse as parse_arguments;
pub use crate::cmdline::Cmdline;
pub use crate::control::{Request, Setting};
pub use crate::listener::Listener;
pub use crate::poll::{Poller, Served};
pub use crate::report::Sink;
pub use crate::serial::Serial;
pub use crate::snapshot::{State, format};
pub use crate::testing::{CountingLine, pattern};
pub use crate::x86::i8042::I8042;
pub use crate::x86::kernel::Image;

macro_rules! whole {
    ($($module:ident),*) => {
        $(pub mod $module {
            pub use crate::$module::*;
        })*
    };
}

whole!(config, http, memory, mmds, virtio);
