//! The words that a process has left with its epoll sets. A server may keep no other pointer to a connection.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};

use super::process::Process;

const MAX_WORDS: usize = 1 << 18;

pub(crate) fn epoll_data(process: &Process) -> Vec<u64> {
    let descriptors = fs::read_dir(process.path("fd")).into_iter().flatten().flatten();
    let sets = descriptors.filter(|entry| {
        fs::read_link(entry.path()).is_ok_and(|file| file.as_os_str() == "anon_inode:[eventpoll]")
    });
    let files = sets.flat_map(|entry| File::open(process.path("fdinfo").join(entry.file_name())));
    // `ep_show_fdinfo` writes a line for each descriptor that the set watches.
    let lines = files.flat_map(|file| BufReader::new(file).lines().map_while(Result::ok));
    let data = |line: String| {
        u64::from_str_radix(line.split_once("data:")?.1.split_whitespace().next()?, 16).ok()
    };
    lines.filter_map(data).take(MAX_WORDS).collect()
}
