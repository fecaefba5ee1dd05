//! How much more memory the daemon and its VMMs could take.

use std::fs;
use std::path::Path;

/// In MiB: the least that the host, our cgroup and those above it have left.
pub fn available() -> Option<u64> {
    available_under(Path::new("/"))
}

fn available_under(root: &Path) -> Option<u64> {
    let host = number(&root.join("proc/meminfo"), "MemAvailable:").map(|kib| kib << 10);
    let membership = fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let ours = membership.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
    let cgroups = Path::new(ours).ancestors().filter_map(|cgroup| {
        let read = |file, name| number(&root.join("sys/fs/cgroup").join(cgroup).join(file), name);
        let limit = read("memory.max", "")?;
        let droppable = read("memory.stat", "inactive_file ")?;
        Some(limit.saturating_add(droppable).saturating_sub(read("memory.current", "")?))
    });
    cgroups.chain(host).min().map(|bytes| bytes >> 20)
}

/// The first on the line that starts with `name`.
fn number(file: &Path, name: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_of_the_host_and_each_cgroup_counts() {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap())
                .and_then(|()| fs::write(path, text))
                .unwrap();
        };
        write("proc/meminfo", "MemTotal: 9999999 kB\nMemAvailable:  102400 kB\n");
        write("proc/self/cgroup", "0::/slice/ours\n");
        write("sys/fs/cgroup/slice/ours/memory.max", "max\n");
        assert_eq!(available_under(root.path()), Some(100));

        write("sys/fs/cgroup/slice/memory.max", &format!("{}\n", 50 << 20));
        write("sys/fs/cgroup/slice/memory.current", &format!("{}\n", 45 << 20));
        write("sys/fs/cgroup/slice/memory.stat", &format!("anon 1\ninactive_file {}\n", 2 << 20));
        assert_eq!(available_under(root.path()), Some(7));
    }
}
