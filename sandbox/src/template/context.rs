//! The folder that `COPY` takes files from, less what its `.dockerignore` leaves out.

use std::fs;
use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use glob::{MatchOptions, Pattern};

const AS_DOCKER: MatchOptions = MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: false,
};

#[derive(Clone)]
pub struct Context {
    root: PathBuf,
    /// Each with whether it leaves paths out, or lets them back in. The last that matches decides.
    rules: Vec<(Pattern, bool)>,
}

impl Context {
    pub fn open(folder: &Path) -> Result<Self> {
        let root =
            folder.canonicalize().with_context(|| format!("cannot use {}", folder.display()))?;
        ensure!(root.is_dir(), "the context {} is not a folder", folder.display());
        let path = root.join(".dockerignore");
        let text = match fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
            text => text.with_context(|| format!("cannot read {}", path.display()))?,
        };
        let mut rules = Vec::new();
        for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines().map(str::trim))
        {
            if !line.is_empty() && !line.starts_with('#') {
                let (rule, ignores) =
                    line.strip_prefix('!').map_or((line, true), |rule| (rule.trim(), false));
                let pattern = pattern(&parts(rule)?.join("/"));
                rules.push((
                    pattern.with_context(|| format!("{}, line {number}", path.display()))?,
                    ignores,
                ));
            }
        }
        Ok(Self { root, rules })
    }

    /// The files and folders that a source of `COPY` names. None of them is outside the context.
    pub fn find(&self, source: &str) -> Result<Vec<PathBuf>> {
        let mut found = vec![self.root.clone()];
        for part in parts(source)? {
            let mut below = Vec::new();
            for folder in found {
                if folder.join(part).exists() {
                    below.push(folder.join(part));
                } else if let Ok(entries) = fs::read_dir(&folder) {
                    let pattern = pattern(part)?;
                    let paths =
                        entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
                    let name = |path: &Path| {
                        path.file_name().unwrap_or_default().to_string_lossy().into_owned()
                    };
                    below.extend(
                        paths
                            .into_iter()
                            .filter(|path| pattern.matches_with(&name(path), AS_DOCKER)),
                    );
                }
            }
            found = below;
        }
        found.retain(|path| self.wants(path, path.is_dir()));
        found.sort();
        for path in &found {
            let real =
                path.canonicalize().with_context(|| format!("cannot read {}", path.display()))?;
            ensure!(
                real.starts_with(&self.root),
                "{source} is a link that leads out of the context"
            );
            ensure!(
                self.wants(&real, real.is_dir()),
                "{source} is a link to what .dockerignore leaves out"
            );
        }
        Ok(found)
    }

    /// A folder that is left out is still entered if a rule might let something in it back in.
    pub fn wants(&self, path: &Path, is_folder: bool) -> bool {
        let path = path.strip_prefix(&self.root).unwrap_or(path).to_string_lossy();
        let covers = |pattern: &Pattern| {
            let mut ancestors = Path::new(&*path).ancestors().filter(|it| *it != Path::new(""));
            ancestors.any(|ancestor| pattern.matches_path_with(ancestor, AS_DOCKER))
        };
        let reaches_inside = |(pattern, ignores): &(Pattern, bool)| {
            !ignores
                && (pattern.as_str().starts_with(&format!("{path}/"))
                    || pattern.as_str().starts_with('*') && pattern.as_str().contains('/'))
        };
        let ignored =
            self.rules.iter().rfind(|(pattern, _)| covers(pattern)).is_some_and(|rule| rule.1);
        !ignored || (is_folder && self.rules.iter().any(reaches_inside))
    }
}

/// Docker takes a leading slash for the context's root.
fn parts(path: &str) -> Result<Vec<&str>> {
    let mut parts = Vec::new();
    for component in Path::new(path).components() {
        match component {
            Component::Normal(part) => parts.extend(part.to_str()),
            Component::ParentDir => {
                _ = parts.pop().with_context(|| format!("{path} is outside the context"))?
            }
            _ => {}
        }
    }
    Ok(parts)
}

fn pattern(text: &str) -> Result<Pattern> {
    // Docker also takes `**.log` for `**/*.log`, and `[^a]` for `[!a]`.
    let text = text.replace("**.", "**/*.").replace("[^", "[!");
    Pattern::new(&text).with_context(|| format!("{text} is not a valid pattern"))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn sources_stay_inside_and_obey_the_ignore_file() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().canonicalize().unwrap().join("context");
        for name in [
            "a.py",
            "b.py",
            "[id].js",
            ".env",
            "src/c.pyc",
            "docs/keep.md",
            "docs/x.md",
            "../secret",
        ] {
            fs::create_dir_all(root.join(name).parent().unwrap()).unwrap();
            fs::write(root.join(name), "").unwrap();
        }
        symlink("..", root.join("up")).unwrap();
        symlink(".env", root.join("env")).unwrap();
        let rules = "\u{feff}.env\r\n\r\n# b.py\r\n**/*.pyc\r\n/docs/\r\n!docs/keep.md\r\n";
        fs::write(root.join(".dockerignore"), rules).unwrap();

        let context = Context::open(&root).unwrap();
        let found = |source| {
            let paths = context.find(source).unwrap().into_iter();
            Vec::from_iter(
                paths.map(|path| path.strip_prefix(&root).unwrap().display().to_string()),
            )
            .join(" ")
        };
        let expected = [
            ("*.py", "a.py b.py"),
            ("/src/../a.py", "a.py"),
            ("[id].js", "[id].js"),
            (".env", ""),
            ("src/*", ""),
            ("docs/*", "docs/keep.md"),
        ];
        for (source, paths) in expected {
            assert_eq!(found(source), paths);
        }
        assert!(context.wants(&root.join("docs"), true));
        for source in ["../secret", "up/secret", "up", "u*/s*", "env"] {
            assert!(context.find(source).is_err(), "{source}");
        }
    }
}
