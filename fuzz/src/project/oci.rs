//! An image's name, and the documents that a registry answers with.

use bellglass_image::internals::manifest::{self, Document};
use bellglass_image::internals::{Digest, Reference};

use crate::input::seed;

pub fn reference(texts: &[&str]) {
    let Ok(reference) = texts[0].parse::<Reference>() else { return };
    // It becomes a part of a URL.
    let text = reference.to_string();
    assert!(text.bytes().all(|byte| byte.is_ascii_graphic() && !b"?#%\\".contains(&byte)));
    assert!(!text.contains("/..") && !reference.short_name().contains('/'));
}

/// In each document, `$` stands for the digest of the next.
pub fn manifests(texts: &[&str]) {
    let (mut documents, mut next) = (Vec::new(), Digest::of(b""));
    for text in texts.iter().rev() {
        let document = text.replace('$', &next.to_string()).into_bytes();
        next = Digest::of(&document);
        documents.push(document);
    }
    let Ok(first) = manifest::parse::<Document>(&documents.pop().unwrap()) else { return };
    if let Err(error) = manifest::resolve(first, |_, _| Ok(documents.pop().unwrap_or_default())) {
        assert!(!format!("{error:#}").contains(char::is_control));
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let documents = [
        r#"{"manifests":[{"digest":"$","size":1,"platform":{"os":"linux","architecture":"amd64"}}]}"#,
        r#"{"config":{"digest":"$","size":1,"annotations":{"a":"b"}},"layers":[{"digest":"$","size":1}]}"#,
        r#"{"os":"linux","architecture":"amd64","variant":"v2","rootfs":{"type":"layers","diff_ids":["$"]},
        "config":{"Env":["A=b"],"User":"a","WorkingDir":"/","Entrypoint":null,"Cmd":["sh"]}}"#,
    ];
    let pinned = format!("[::1]:5000/a/b@{}", Digest::of(b""));
    vec![seed(&[3], &["a.test:5000/b/c:1.0"]), seed(&[3], &[pinned]), seed(&[4], &documents)]
}
