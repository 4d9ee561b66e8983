//! What the name of a dump's file says of its process, and of its place in a series.

use std::path::Path;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct FileName {
    pub(crate) text: String,
    pub(crate) pid: Option<u32>,
    /// gperftools gives a forked child another prefix than its parent, and no process ID.
    pub(crate) prefix: Option<String>,
    /// The number that the allocator gave the dump.
    pub(crate) sequence: Option<u64>,
}

impl FileName {
    /// Reads jemalloc's `PREFIX.PID.SEQUENCE.i7.heap` and gperftools' `PREFIX.0007.heap`.
    pub(crate) fn of(path: &Path) -> Self {
        let text = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let words: Vec<&str> = text.trim_suffix(".gz").split('.').collect();
        let is_cause = |word: &str| {
            word == "f"
                || word.strip_prefix(['i', 'm', 'u']).is_some_and(|it| it.parse::<u64>().is_ok())
        };
        let (pid, prefix, sequence) = match words[..] {
            [.., pid, sequence, cause, "heap"] if is_cause(cause) => {
                (pid.parse().ok(), None, sequence.parse().ok())
            }
            [ref prefix @ .., sequence, "heap"] if sequence.len() >= 4 => {
                let sequence = sequence.parse().ok();
                (None, sequence.map(|_| prefix.join(".")), sequence)
            }
            _ => (None, None, None),
        };
        Self { text, pid, prefix, sequence }
    }

    /// All numbers in the name, by which `heap-9` comes before `heap-10`.
    pub(crate) fn numbers(&self) -> Vec<u64> {
        self.text.split(|c: char| !c.is_ascii_digit()).filter_map(|it| it.parse().ok()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_allocators_names_give_their_process_and_sequence() {
        for (name, pid, prefix, sequence) in [
            ("dumps/jeprof.31206.12.i9.heap", Some(31206), None, Some(12)),
            ("my.app.7.3.f.heap.gz", Some(7), None, Some(3)),
            ("server_41.0012.heap", None, Some("server_41"), Some(12)),
            ("server.before.heap", None, None, None),
            ("heap.pb.gz", None, None, None),
        ] {
            let found = FileName::of(Path::new(name));
            assert_eq!(
                (found.pid, found.prefix.as_deref(), found.sequence),
                (pid, prefix, sequence)
            );
        }
    }
}
