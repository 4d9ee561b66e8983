//! Our look-up against addr2line's, at addresses all over real files.

use std::fs::File;
use std::path::Path;

use super::*;
use crate::DebugSearch;
use crate::elf::Elf;

fn mapped(path: &Path) -> MappedFile {
    MappedFile::new(File::open(path).unwrap()).unwrap()
}

fn by_addr2line(context: &addr2line::Context<Bytes>, address: u64) -> Vec<Function> {
    let mut frames = context.find_frames(address).skip_all_loads().unwrap();
    let mut functions: Vec<_> = std::iter::from_fn(|| frames.next().unwrap())
        .map(|frame| Function {
            name: frame.function.map(|function| text(&function.name)).unwrap_or_default(),
            file: frame.location.as_ref().and_then(|at| at.file).map(str::to_owned),
            line: frame.location.and_then(|at| at.line),
        })
        .collect();
    functions.reverse();
    functions
}

/// This test's own program is Rust with DWARF 4, and glibc's debug file is C with compressed DWARF 5.
#[test]
fn frames_and_lines_are_those_that_addr2line_finds() {
    let libc =
        mapped(Path::new(&format!("/usr/lib/{}-linux-gnu/libc.so.6", std::env::consts::ARCH)));
    let id = Elf::parse(libc.bytes()).unwrap().build_id().unwrap();
    let libc_debug = format!("/usr/lib/debug/.build-id/{}/{}.debug", &id[..2], &id[2..]);
    for path in [std::env::current_exe().unwrap(), libc_debug.into()] {
        let (file, places) = (mapped(&path), Places::new(&DebugSearch::nowhere(), &path));
        let context = addr2line::Context::from_dwarf(Sections::new(mapped(&path)).dwarf()).unwrap();
        let mut reader = DwarfReader::open(mapped(&path), None, None);
        let mut inlined = 0;
        for function in Elf::parse(file.bytes()).unwrap().functions().step_by(5) {
            let address = function.address + function.address % 61;
            let (mut ours, shortfall) = reader.functions(address, &places, 0);
            let theirs = by_addr2line(&context, address);
            // The assembler describes a function once for each of its aliases, and any will do.
            if let ([ours], [theirs]) = (&mut ours[..], &theirs[..])
                && ours.file.as_ref().is_some_and(|file| file.ends_with(".S"))
            {
                ours.name.clone_from(&theirs.name);
            }
            assert_eq!((&ours, shortfall), (&theirs, None), "{}+{address:#x}", path.display());
            inlined += usize::from(ours.len() > 1);
        }
        assert!(inlined > 50, "{}: only {inlined} were in inlined calls", path.display());
    }
}
