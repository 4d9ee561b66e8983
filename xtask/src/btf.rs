//! Takes the one unstable part out of the type information (BTF) that LLVM writes.
//!
//! A struct that is only pointed to gets a forward declaration. LLVM appends those, and their
//! names, in the order of its own heap addresses (`FixupDerivedTypes` in BTFDebug.h), so two builds
//! of the same sources can differ. Neither the loader nor the verifier needs the declarations.
//! The format is in the kernel's Documentation/bpf/btf.rst.

use anyhow::{Context, Result, bail, ensure};

/// The header's length in words, and its fields that give where the types and the strings lie.
const HEADER: usize = 6;
const TYPES_LENGTH: usize = 3;
const STRINGS_OFFSET: usize = 4;
const STRINGS_LENGTH: usize = 5;

/// Every type opens with three words: its name, its kind and count, and its size or another type.
const COMMON: usize = 3;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Declaration,
    /// A pointer, a typedef or a qualifier, whose third word is another type.
    Derived,
    Other,
}

/// Returns `btf` without its forward declarations. What pointed to one then points to `void`.
pub(crate) fn without_declarations(btf: &[u8]) -> Result<Vec<u8>> {
    let words: Vec<u32> = btf.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).collect();
    let mut header: [u32; HEADER] = *words.first_chunk().context("the BTF has no header")?;
    let end = HEADER + header[TYPES_LENGTH] as usize / 4;
    let mut types = split(words.get(HEADER..end).context("the BTF is cut short")?)?;
    let mut strings = &btf[4 * end..];

    while let Some((_, declaration)) = types.pop_if(|(kind, _)| *kind == Kind::Declaration) {
        // A name that another type had already lies earlier in the table, and stays.
        let (before, name) = strings.split_at(declaration[0] as usize);
        if name.iter().filter(|byte| **byte == 0).count() == 1 {
            strings = before;
        }
    }
    let last = types.len() as u32;
    let mut kept = Vec::new();
    for (kind, mut words) in types {
        ensure!(kind != Kind::Declaration, "a forward declaration is not among the last types");
        if kind == Kind::Derived && words[2] > last {
            words[2] = 0;
        }
        kept.extend(words);
    }
    header[TYPES_LENGTH] = 4 * kept.len() as u32;
    header[STRINGS_OFFSET] = header[TYPES_LENGTH];
    header[STRINGS_LENGTH] = strings.len() as u32;
    let bytes = header.into_iter().chain(kept).flat_map(u32::to_le_bytes);
    Ok(bytes.chain(strings.iter().copied()).collect())
}

/// Cuts the table of types into the words of each.
fn split(mut table: &[u32]) -> Result<Vec<(Kind, Vec<u32>)>> {
    let mut types = Vec::new();
    while let [_, info, ..] = *table {
        let count = (info & 0xffff) as usize;
        let (kind, more) = match info >> 24 & 0x1f {
            // The numbers are those of `BTF_KIND_*`.
            7 => (Kind::Declaration, 0),
            2 | 8..=11 | 18 => (Kind::Derived, 0),
            12 | 16 => (Kind::Other, 0),
            1 | 14 | 17 => (Kind::Other, 1),
            3 => (Kind::Other, 3),
            6 | 13 => (Kind::Other, 2 * count),
            4 | 5 | 15 | 19 => (Kind::Other, 3 * count),
            unknown => bail!("the BTF has a type of the unknown kind {unknown}"),
        };
        let words = table.split_off(..COMMON + more).context("a type of the BTF is cut short")?;
        types.push((kind, words.to_vec()));
    }
    Ok(types)
}

#[cfg(test)]
mod tests {
    use super::*;

    const POINTER: u32 = 2 << 24;
    const DECLARATION: u32 = 7 << 24;

    fn btf(types: &[[u32; 3]], strings: &str) -> Vec<u8> {
        let length = 12 * types.len() as u32;
        let header = [0x1_eb9f, 24, 0, length, length, strings.len() as u32];
        let words = header.iter().chain(types.as_flattened());
        words.flat_map(|word| word.to_le_bytes()).chain(strings.bytes()).collect()
    }

    #[test]
    fn the_order_of_declarations_leaves_no_trace() {
        let with = |first, second, strings| {
            let pointers = [[1, POINTER, first], [0, POINTER, second], [0, POINTER, 1]];
            let declarations = [[3, DECLARATION, 0], [1, DECLARATION, 0], [5, DECLARATION, 0]];
            without_declarations(&btf(&[pointers, declarations].concat(), strings)).unwrap()
        };
        let expected = btf(&[[1, POINTER, 0], [0, POINTER, 0], [0, POINTER, 1]], "\0p\0");
        assert_eq!(with(4, 6, "\0p\0a\0b\0"), expected);
        assert_eq!(with(6, 4, "\0p\0b\0a\0"), expected);
    }
}
