//! The files of a guest that has this machine's processor, and so can run this machine's own programs.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use crate::arch::Arch;
use crate::shell::target_dir;

/// Loaded by name, so that `ldd` does not list them. `ARCH` stands for the processor. Python needs
/// no more of its library to start.
const LOADED_LATER: [&str; 9] = [
    "/lib/ld-musl-ARCH.so.1",
    "/lib/ARCH-linux-gnu/libgcc_s.so.1",
    "/usr/bin/nsenter",
    "/usr/bin/taskset",
    "/usr/bin/unshare",
    "/usr/lib/python3.11/encodings/__init__.py",
    "/usr/lib/python3.11/encodings/aliases.py",
    "/usr/lib/python3.11/encodings/utf_8.py",
    "/usr/lib/python3.11/os.py",
];

/// Copies the `tests` and all that they need into `root`. Every file keeps the path that it has here, so the
/// tests find it as they do on the host.
pub(crate) fn copy_host_files(tests: &Path, root: &Path) -> Result<()> {
    let mut files: BTreeSet<PathBuf> =
        LOADED_LATER.map(|it| it.replace("ARCH", Arch::HOST.gnu()).into()).into();
    files.extend(["memtrace", "memtraced"].map(|name| target_dir().join("debug").join(name)));
    files.extend([tests.to_owned(), "/bin/busybox".into()]);
    let programs = fs::read_dir(target_dir().join("programs"))?.flatten().map(|entry| entry.path());
    files.extend(
        programs.filter(|path| path.is_file() && path.extension().is_none_or(|kind| kind == "so")),
    );
    let libraries = Command::new("ldd").args(&files).stderr(Stdio::null()).output()?.stdout;
    let libraries = String::from_utf8_lossy(&libraries);
    files.extend(libraries.lines().filter_map(library_path).map(PathBuf::from));

    for file in &files {
        let copy = root.join(file.strip_prefix("/")?);
        fs::create_dir_all(copy.parent().context("a file with no directory")?)?;
        fs::copy(file, copy).with_context(|| format!("cannot copy {}", file.display()))?;
    }
    Ok(())
}

/// The path in a line of `ldd`'s output, which is `NAME => PATH (ADDRESS)` or `PATH (ADDRESS)`.
fn library_path(line: &str) -> Option<&str> {
    let (library, _address) = line.strip_prefix('\t')?.rsplit_once(" (0x")?;
    let path = library.split_once(" => ").map_or(library, |(_name, path)| path);
    path.starts_with('/').then_some(path)
}

#[cfg(test)]
mod tests {
    use super::library_path;

    #[test]
    fn a_librarys_path_may_hold_spaces() {
        for (line, path) in [
            ("\tstacks.so => /my work/stacks.so (0x00007f00)", Some("/my work/stacks.so")),
            ("\t/lib64/ld-linux-x86-64.so.2 (0x00007f00)", Some("/lib64/ld-linux-x86-64.so.2")),
            ("\tlinux-vdso.so.1 (0x00007f00)", None),
            ("\tlibc.so => not found", None),
            ("/my work/stacks:", None),
        ] {
            assert_eq!(library_path(line), path);
        }
    }
}
