//! Recognizes code that a process has copied from a file onto other memory at the same address, as
//! huge-page loaders do. `/proc` shows no file there, but the file's other parts still lie beside it.

use std::fs::File;
use std::os::unix::fs::FileExt;

use memtrace_binary::Binary;
use memtrace_common::address::{Bias, ElfAddress};

use crate::model::Mapping;
use crate::target::Process;

const COMPARED_BYTES: u64 = 1024;

/// The mappings of files that lie next to the one at `index`, past any other pieces of the same copy.
pub(super) fn neighbours(mappings: &[Mapping], index: usize) -> impl Iterator<Item = &Mapping> {
    let copy = &mappings[index];
    let is_other = |it: &&Mapping| !it.is_executable || it.inode != 0 && it.path != copy.path;
    let around =
        [mappings[..index].iter().rfind(is_other), mappings[index + 1..].iter().find(is_other)];
    around.into_iter().flatten().filter(|mapping| mapping.inode != 0)
}

/// The bias at which `copy` holds code of the file that `neighbour` maps, if it does.
pub(super) fn bias_of(
    copy: &Mapping,
    neighbour: &Mapping,
    (file, binary): (&File, &Binary),
    process: &Process,
) -> Option<Bias> {
    let memory = File::open(process.path("mem")).ok()?;
    let is_alike = |bias: Bias, code: std::ops::Range<ElfAddress>| {
        let start = bias.apply(code.start).max(copy.range.start);
        let length = bias.apply(code.end).min(copy.range.end).0.checked_sub(start.0)?;
        let [mut found, mut expected] =
            [(); 2].map(|()| vec![0; length.min(COMPARED_BYTES) as usize]);
        memory.read_exact_at(&mut found, start.0).ok()?;
        let offset = binary.offset_of(ElfAddress(start.0.wrapping_sub(bias.0)))?;
        file.read_exact_at(&mut expected, offset.0).ok()?;
        // Breakpoints and patches may have been copied too.
        let equal = found.iter().zip(&expected).filter(|(a, b)| a == b).count();
        Some(equal * 10 > found.len() * 9)
    };
    let mut biases = binary.possible_biases(&neighbour.range, neighbour.offset).into_iter();
    biases.find(|&bias| binary.code().any(|code| is_alike(bias, code) == Some(true)))
}
