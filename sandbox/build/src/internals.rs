//! Exposes this crate's private parsers to the fuzz targets.

use std::path::PathBuf;

use anyhow::Result;
use bellglass_storage::template::Settings;

use crate::dockerfile::Dockerfile;
use crate::steps::Action;

/// Plans a build, and returns the host's paths that it would copy.
pub fn sources(dockerfile: &Dockerfile) -> Result<Vec<PathBuf>> {
    let steps = dockerfile.plan(&mut Settings::default())?;
    let imports = steps.into_iter().flat_map(|step| match step.action {
        Action::Copy(imports) => imports,
        _ => Vec::new(),
    });
    Ok(imports.map(|import| import.source).collect())
}
