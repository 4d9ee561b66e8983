//! Parses the lines of `/proc/PID/maps`, whose paths need not be text.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use memtrace_common::address::{Address, FileOffset};

use crate::model::Mapping;

pub(super) fn without_deleted(path: &OsStr) -> &OsStr {
    path.as_bytes().strip_suffix(b" (deleted)").map_or(path, OsStr::from_bytes)
}

pub(super) fn parse(line: &[u8]) -> Option<Mapping> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut text = || str::from_utf8(fields.next()?).ok();
    let hex = |digits: &str| u64::from_str_radix(digits, 16).ok();
    let ((start, end), permissions, offset) = (text()?.split_once('-')?, text()?, text()?);
    let (_device, inode) = (text()?, text()?);
    Some(Mapping {
        range: Address(hex(start)?)..Address(hex(end)?),
        is_accessible: !permissions.starts_with("---"),
        is_executable: permissions.contains('x'),
        is_writable: permissions.contains('w'),
        offset: FileOffset(hex(offset)?),
        inode: inode.parse().ok()?,
        path: without_deleted(OsStr::from_bytes(
            fields.next().unwrap_or_default().trim_ascii_start(),
        ))
        .into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_may_hold_spaces_or_be_missing() {
        let file =
            parse(b"7f00-7f80 r-xp 00026000 fe:00 42       /opt/my lib.so (deleted)").unwrap();
        assert_eq!(file.range, Address(0x7f00)..Address(0x7f80));
        assert_eq!((file.offset, file.inode), (FileOffset(0x26000), 42));
        assert!(file.is_executable && file.path.as_os_str() == "/opt/my lib.so");
        let reserved = parse(b"1000-2000 ---p 00000000 00:00 0 ").unwrap();
        assert!(!reserved.is_accessible && reserved.path.as_os_str().is_empty());
    }
}
