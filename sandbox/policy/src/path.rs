//! Matches a request's path against the `paths` of a rule. A path that a server might read as
//! another is never compared with a rule.

/// Returns whether `path` matches `pattern`, in which `*` stands for any text, slashes included.
pub fn matches(pattern: &str, path: &str) -> bool {
    let mut parts = pattern.split('*');
    let Some(mut rest) = parts.next().and_then(|start| path.strip_prefix(start)) else {
        return false;
    };
    let Some(end) = parts.next_back() else { return rest.is_empty() };
    for part in parts {
        let Some((_, after)) = rest.split_once(part) else { return false };
        rest = after;
    }
    rest.ends_with(end)
}

/// Returns whether every server would take `path` to be below each of its own prefixes.
pub fn is_plain(path: &str) -> bool {
    let mut decoded = path.to_ascii_lowercase();
    // Some servers decode twice.
    for (code, character) in [("%25", "%"), ("%2e", "."), ("%2f", "/"), ("%5c", "/"), ("%3b", ";")]
    {
        decoded = decoded.replace(code, character);
    }
    let climbs = |segment: &str| matches!(segment.split(';').next(), Some("." | ".."));
    path.starts_with('/')
        && path.bytes().all(|byte| byte.is_ascii_graphic())
        && !["%00", "%25", "%c0", "%c1", "%u"].iter().any(|code| decoded.contains(code))
        && !decoded.split(['/', '\\']).any(climbs)
}
