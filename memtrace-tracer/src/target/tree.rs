//! The lists that `/proc` keeps: of all processes, of their parents, and of their threads.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::{fs, io};

use super::status::Status;
use crate::model::Pid;

pub fn all_processes() -> io::Result<BTreeSet<Pid>> {
    check_proc()?;
    numbered_entries("/proc")
}

pub(super) fn threads_of(pid: Pid) -> io::Result<BTreeSet<Pid>> {
    numbered_entries(&format!("/proc/{pid}/task"))
}

pub(super) fn check_proc() -> io::Result<()> {
    match fs::read_link("/proc/self") {
        Ok(own) if own == Path::new(&Pid::own().to_string()) => Ok(()),
        _ => Err(io::Error::other(
            "/proc does not belong to this PID namespace. Mount one that does",
        )),
    }
}

fn numbered_entries(directory: &str) -> io::Result<BTreeSet<Pid>> {
    Ok(fs::read_dir(directory)?
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .collect())
}

/// The children of each process that has any.
pub(crate) fn children_by_parent() -> io::Result<HashMap<Pid, Vec<Pid>>> {
    let mut children: HashMap<Pid, Vec<Pid>> = HashMap::new();
    for pid in all_processes()? {
        if let Some(parent) = Status::of(pid).ok().and_then(|status| status.number("PPid")) {
            children.entry(parent).or_default().push(pid);
        }
    }
    Ok(children)
}

/// Each descendant of a process with its parent. Parents come first, and memtrace is left out.
pub fn descendants(root: Pid) -> io::Result<Vec<(Pid, Pid)>> {
    let (mut tree, mut found, mut next) = (children_by_parent()?, vec![(root, root)], 0);
    while let Some(&(parent, _)) = found.get(next) {
        let children = tree.remove(&parent).into_iter().flatten();
        found.extend(children.filter(|&child| child != Pid::own()).map(|child| (child, parent)));
        next += 1;
    }
    Ok(found.split_off(1))
}
