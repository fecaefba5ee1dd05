//! Puts the proxy's authority where the image's programs look for authorities, and takes it out.
//!
//! The authority goes among the sources from which a distribution's tools make their lists, and
//! also into the lists themselves, since those tools take seconds to run.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown, symlink};
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bellglass_protocol::BUNDLE_FILE;

use super::keystore;
use crate::error::Context;

/// Where Debian and Alpine, Red Hat, and SUSE keep the system's list. An image that has none gets
/// the first.
pub const BUNDLES: [&str; 3] = [
    "etc/ssl/certs/ca-certificates.crt",
    "etc/pki/tls/certs/ca-bundle.crt",
    "etc/ssl/ca-bundle.pem",
];

/// Further lists in PEM. A `*` at the end of a name stands for any text.
const OTHER_BUNDLES: [&str; 6] = [
    "etc/ssl/cert.pem",
    "etc/pki/tls/certs/ca-bundle.trust.crt",
    "usr/local/lib/python*/site-packages/certifi/cacert.pem",
    "usr/local/lib/python*/site-packages/pip/_vendor/certifi/cacert.pem",
    "usr/local/lib/python*/dist-packages/certifi/cacert.pem",
    "usr/local/lib/python*/dist-packages/pip/_vendor/certifi/cacert.pem",
];

const KEYSTORES: [&str; 9] = [
    "etc/ssl/certs/java/cacerts",
    "etc/pki/java/cacerts",
    "usr/lib/jvm/*/lib/security/cacerts",
    "usr/lib/jvm/*/jre/lib/security/cacerts",
    "usr/java/*/lib/security/cacerts",
    "usr/local/openjdk*/lib/security/cacerts",
    "opt/*/lib/security/cacerts",
    "opt/java/*/lib/security/cacerts",
    "opt/java/*/jre/lib/security/cacerts",
];

/// The source for Debian's and Alpine's tools. It is always made, since they may be installed
/// later.
const SOURCE: &str = "usr/local/share/ca-certificates/bellglass.crt";

/// The sources for Red Hat's, SUSE's and Arch's tools, which are made where their folder is.
const OTHER_SOURCES: [&str; 3] = [
    "etc/pki/ca-trust/source/anchors/bellglass.crt",
    "etc/pki/trust/anchors/bellglass.crt",
    "etc/ca-certificates/trust-source/anchors/bellglass.crt",
];

/// Debian makes a new Java keystore from links such as the first. OpenSSL finds a certificate by
/// the hash of its name, which `openssl x509 -subject_hash` prints.
const LINKS: [&str; 2] = ["etc/ssl/certs/bellglass.pem", "etc/ssl/certs/4f14dcfc.0"];

/// What Alpine's and Red Hat's tools make of the source, should they run.
const DERIVED: [&str; 4] = [
    "etc/ssl/certs/ca-cert-bellglass.pem",
    "etc/ssl/certs/bellglass_egress_proxy.pem",
    "etc/pki/ca-trust/extracted/pem/directory-hash/bellglass_egress_proxy.pem",
    "etc/pki/ca-trust/extracted/pem/directory-hash/4f14dcfc.0",
];

/// Node's own builds have their authorities built in, so their npm needs a setting.
const NODE_PREFIXES: [&str; 2] = ["usr/local", "usr"];

const LONGEST_FILE: u64 = 4 << 20;

/// A `*` looks at no more of a folder than this.
const MAX_NAMES: usize = 256;

/// The trust stores of the image at `root`, and the authority to put in them.
pub struct SystemStore<'a> {
    pub root: &'a Path,
    /// The authority's certificate.
    pub pem: &'a str,
}

impl SystemStore<'_> {
    /// Adds the authority. It does all that it can, and returns the first error.
    pub fn add(&self) -> io::Result<()> {
        let source = self.root.join(SOURCE);
        let mut results = vec![create(&source, self.pem.as_bytes())];
        let others = OTHER_SOURCES.map(|path| self.root.join(path));
        for other in others.iter().filter(|path| path.parent().is_some_and(Path::is_dir)) {
            results.push(create(other, self.pem.as_bytes()));
        }
        for link in LINKS.map(|path| self.root.join(path)) {
            let _ = fs::remove_file(&link);
            results.push(make_parent(&link).and_then(|()| symlink(&source, &link)));
        }
        if self.find(&BUNDLES).is_empty() {
            results.push(create(&self.root.join(BUNDLES[0]), b""));
        }
        for npmrc in self.npmrcs().filter(|path| !path.exists()) {
            results.push(create(&npmrc, b""));
        }
        results.push(self.edit_lists(true));
        results.into_iter().collect()
    }

    /// Removes the authority, also from the lists that have been made since it was added.
    pub fn remove(&self) -> io::Result<()> {
        for path in [SOURCE].iter().chain(&OTHER_SOURCES).chain(&LINKS).chain(&DERIVED) {
            match fs::remove_file(self.root.join(path)) {
                Err(error)
                    if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {}
                removed => removed.context(format_args!("cannot remove /{path}"))?,
            }
        }
        self.edit_lists(false)
    }

    fn edit_lists(&self, is_trusted: bool) -> io::Result<()> {
        let body = Vec::from_iter(self.pem.lines().filter(|line| !line.starts_with("-----")));
        let der = STANDARD.decode(body.concat()).ok().filter(|_| body.len() > 1);
        let der = der.ok_or_else(|| io::Error::other("the authority is not in PEM"))?;
        // Red Hat's tools append to a certificate, which changes its last line.
        let mark = body[..body.len() - 1].join("\n");
        // Our text goes first, so that taking it out leaves a file just as it was.
        let lead_with = |ours: &str, rest: Vec<u8>| {
            Some(if is_trusted { [ours.as_bytes(), &rest].concat() } else { rest })
        };

        let mut results = Vec::new();
        for path in self.find(&[&BUNDLES[..], &OTHER_BUNDLES].concat()) {
            results.push(replace(&path, |old| lead_with(self.pem, without_blocks(old, &mark))));
        }
        for path in self.find(&KEYSTORES) {
            results.push(replace(&path, |old| keystore::edit(old, &der, is_trusted)));
        }
        let setting = format!("cafile={BUNDLE_FILE}\n");
        for path in self.npmrcs().filter_map(|path| path.canonicalize().ok()) {
            results.push(replace(&path, |old| {
                let lines = old.split_inclusive(|byte| *byte == b'\n');
                let others = lines.filter(|line| *line != setting.as_bytes());
                lead_with(&setting, others.flatten().copied().collect())
            }));
        }
        results.into_iter().collect()
    }

    fn npmrcs(&self) -> impl Iterator<Item = PathBuf> {
        let prefixes = NODE_PREFIXES.map(|prefix| self.root.join(prefix)).into_iter();
        prefixes
            .filter(|prefix| prefix.join("lib/node_modules/npm").is_dir())
            .map(|prefix| prefix.join("etc/npmrc"))
    }

    /// Returns the files that `patterns` lead to, each once however many links it has.
    fn find(&self, patterns: &[&str]) -> BTreeSet<PathBuf> {
        let expand = |pattern: &&str| {
            pattern.split('/').fold(vec![self.root.to_owned()], |folders, name| {
                folders.iter().flat_map(|folder| children(folder, name)).take(MAX_NAMES).collect()
            })
        };
        patterns.iter().flat_map(expand).filter_map(|path| path.canonicalize().ok()).collect()
    }
}

fn children(folder: &Path, name: &str) -> Vec<PathBuf> {
    let Some(start) = name.strip_suffix('*') else { return vec![folder.join(name)] };
    let entries = fs::read_dir(folder).into_iter().flatten().flatten().take(MAX_NAMES);
    let entries =
        entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(start.as_bytes()));
    entries.map(|entry| entry.path()).collect()
}

/// Returns `bundle` without the blocks of PEM that hold `mark`.
fn without_blocks(bundle: &[u8], mark: &str) -> Vec<u8> {
    let mut kept = Vec::with_capacity(bundle.len());
    // This holds the offsets in `kept` of the present block's first line and of its body.
    let mut block_start = None;
    for line in bundle.split_inclusive(|byte| *byte == b'\n') {
        if line.starts_with(b"-----BEGIN ") {
            block_start = Some((kept.len(), kept.len() + line.len()));
        }
        kept.extend_from_slice(line);
        if let Some((start, body)) = block_start.take_if(|_| line.starts_with(b"-----END "))
            && kept[body..].starts_with(mark.as_bytes())
        {
            kept.truncate(start);
        }
    }
    kept
}

/// Reads a regular file of bounded size. A workload may have put a pipe or a device there, and the
/// agent must never block.
pub fn read(path: &Path) -> io::Result<(Vec<u8>, fs::Metadata)> {
    let file =
        File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    let metadata = file.metadata()?;
    if !metadata.is_file() || metadata.len() > LONGEST_FILE {
        return Err(io::Error::other("the path is not a regular file of at most 4 MiB"));
    }
    let mut contents = Vec::new();
    file.take(LONGEST_FILE).read_to_end(&mut contents)?;
    Ok((contents, metadata))
}

/// Writes a new file in the old one's place, with its owner, mode and time. To write in place would
/// have the overlay sync a copy first. A file that is left empty was ours, and is removed.
fn replace(path: &Path, edit: impl FnOnce(&[u8]) -> Option<Vec<u8>>) -> io::Result<()> {
    let draft = path.with_added_extension("bellglass");
    let replace = || {
        let (old, metadata) = read(path)?;
        let Some(new) = edit(&old).filter(|new| *new != old) else { return Ok(()) };
        if new.is_empty() {
            return fs::remove_file(path);
        }
        let file = create_file(&draft, &new)?;
        fchown(&file, Some(metadata.uid()), Some(metadata.gid()))?;
        file.set_permissions(metadata.permissions())?;
        file.set_modified(metadata.modified()?)?;
        fs::rename(&draft, path)
    };
    let replaced = replace();
    if replaced.is_err() {
        let _ = fs::remove_file(&draft);
    }
    replaced.context(format_args!("cannot update {}", path.display()))
}

fn create(path: &Path, contents: &[u8]) -> io::Result<()> {
    let created = make_parent(path).and_then(|()| create_file(path, contents));
    created.map(drop).context(format_args!("cannot write {}", path.display()))
}

fn create_file(path: &Path, contents: &[u8]) -> io::Result<File> {
    let _ = fs::remove_file(path);
    let mut file = File::options().write(true).create_new(true).mode(0o644).open(path)?;
    file.write_all(contents).map(|()| file)
}

fn make_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::process;

    use super::*;

    const THEIRS: &str = "-----BEGIN CERTIFICATE-----\ndGhl\naXJz\n-----END CERTIFICATE-----\n";
    const OURS: &str = "-----BEGIN CERTIFICATE-----\nb3Vy\nIG93\nbg==\n-----END CERTIFICATE-----\n";

    /// An image's root, with these files.
    struct Image(PathBuf);

    impl Image {
        fn new(name: &str, files: &[(&str, &[u8])]) -> Self {
            let root = std::env::temp_dir().join(format!("bellglass-{name}-{}", process::id()));
            for (path, contents) in files {
                create(&root.join(path), contents).unwrap();
            }
            Self(root)
        }

        fn store(&self) -> SystemStore<'_> {
            SystemStore { root: &self.0, pem: OURS }
        }

        fn text(&self, path: &str) -> String {
            String::from_utf8_lossy(&fs::read(self.0.join(path)).unwrap()).into_owned()
        }

        fn files(&self) -> BTreeMap<PathBuf, Option<Vec<u8>>> {
            let mut files = BTreeMap::new();
            let mut folders = vec![self.0.clone()];
            while let Some(folder) = folders.pop() {
                let (inner, own): (Vec<_>, _) =
                    children(&folder, "*").into_iter().partition(|path| path.is_dir());
                folders.extend(inner);
                files.extend(own.into_iter().map(|path| (path.clone(), fs::read(path).ok())));
            }
            files
        }
    }

    impl Drop for Image {
        fn drop(&mut self) {
            fs::remove_dir_all(&self.0).unwrap();
        }
    }

    #[test]
    fn each_layout_gets_the_authority_and_is_then_left_as_it_was() {
        let extracted = "etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem";
        let certifi = "usr/local/lib/python3.13/site-packages/certifi/cacert.pem";
        let [jks, pkcs12] = keystore::tests::empty_stores();
        let keystores = ["etc/ssl/certs/java/cacerts", "opt/java/openjdk/lib/security/cacerts"];
        let files: [(&str, &[u8]); 8] = [
            (BUNDLES[0], THEIRS.as_bytes()),
            (extracted, THEIRS.as_bytes()),
            (certifi, THEIRS.as_bytes()),
            (keystores[0], &jks),
            (keystores[1], &pkcs12),
            ("etc/pki/ca-trust/source/anchors/README", b"text"),
            ("etc/pki/tls/certs/README", b"text"),
            ("usr/local/lib/node_modules/npm/index.js", b"text"),
        ];
        let image = Image::new("layouts", &files);
        symlink("certs/ca-certificates.crt", image.0.join("etc/ssl/cert.pem")).unwrap();
        symlink(image.0.join(extracted), image.0.join(BUNDLES[1])).unwrap();
        let before = image.files();

        for _ in 0..2 {
            image.store().add().unwrap();
        }
        for bundle in [BUNDLES[0], BUNDLES[1], extracted, certifi, "etc/ssl/cert.pem"] {
            assert_eq!(image.text(bundle), [OURS, THEIRS].concat(), "{bundle}");
        }
        for source in [SOURCE, OTHER_SOURCES[0], LINKS[0], LINKS[1]] {
            assert_eq!(image.text(source), OURS, "{source}");
        }
        assert_eq!(keystores.map(|path| image.text(path).matches("our own").count()), [1, 1]);
        assert_eq!(image.text("usr/local/etc/npmrc"), "cafile=/dev/bellglass/bundle.pem\n");

        image.store().remove().unwrap();
        assert_eq!(image.files(), before);
    }

    #[test]
    fn the_authority_is_taken_out_of_lists_that_were_made_later() {
        let image = Image::new("later", &[("etc/passwd", b"root")]);
        image.store().add().unwrap();
        assert_eq!(image.text(BUNDLES[0]), OURS);
        let extended =
            OURS.replace("CERTIFICATE", "TRUSTED CERTIFICATE").replace("bg==", "bm1v\ncmU=");
        for (path, ours) in [(BUNDLES[0], OURS), (OTHER_BUNDLES[1], &extended)] {
            create(&image.0.join(path), [THEIRS, ours, THEIRS].concat().as_bytes()).unwrap();
        }
        image.store().remove().unwrap();
        let both = THEIRS.repeat(2);
        assert_eq!([BUNDLES[0], OTHER_BUNDLES[1]].map(|path| image.text(path)), [&*both; 2]);
    }
}
