//! What the fuzz targets reach into.

use std::path::PathBuf;

use anyhow::Result;

pub use crate::image::{Builder, Changes, decompress, tar, tree};
pub use crate::oci::digest::Digest;
pub use crate::oci::{Reference, manifest};
use crate::template::steps::Action;
use crate::template::{Dockerfile, Settings};
pub use crate::text::terminal_filter::{TerminalFilter, is_text_and_colours};

/// Plans a build, and gives the host's paths that it would copy.
pub fn sources(dockerfile: &Dockerfile) -> Result<Vec<PathBuf>> {
    let steps = dockerfile.plan(&mut Settings::default())?;
    let imports = steps.into_iter().flat_map(|step| match step.action {
        Action::Copy(imports) => imports,
        _ => Vec::new(),
    });
    Ok(imports.map(|import| import.source).collect())
}
