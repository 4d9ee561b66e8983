//! Scans the heap of the fuzzer's process. The second half of its edits is made between the passes.

use std::cell::Cell;
use std::io;
use std::ops::{ControlFlow, Range};
use std::time::Duration;

use memtrace_binary::Variables;
use memtrace_profile::survey::heap::Heap;

use super::allowance::Allowance;
use super::failure::{Result, ScanFailure};
use super::process::with_lister;
use super::pulse::Pulse;
use super::scan::{Scan, Target};
use super::terrain::Terrain;
use super::terrain::modules::{Module, Modules};
use crate::model::Mapping;
use crate::survey::claims::Claims;
use crate::survey::fuzz::{EDIT_BYTES, Memory, claim_all, regions};
use crate::survey::images::Image;
use crate::survey::pages::Pages;
use crate::survey::process::Layout;

struct Fuzzed<'a> {
    memory: Memory,
    later_edits: Cell<&'a [u8]>,
}

impl Target for Fuzzed<'_> {
    fn list(&self, pulse: &Pulse<'_>, visit: &mut dyn FnMut(Range<u64>)) -> Result<Terrain> {
        let (pages, regions) = (self.pages()?, regions());
        let mut claims = Claims::new(&regions);
        let ((heaps, stacks), found) =
            with_lister(pulse, visit, |it| claim_all(&pages, &mut claims, Some(it)))?;
        let mapping = Mapping { is_writable: false, ..regions[0].mapping.clone() };
        let python = Module { mapping, file_name: "libpython".to_owned(), is_program: false };
        let layout = Layout { claims: &claims, heaps: &heaps, images: &[], stacks: &stacks };
        let mut terrain = Terrain::new(&layout, Modules::new(vec![python]), Vec::new(), |_| false);
        terrain.add_found(found);
        Ok(terrain)
    }

    fn pages(&self) -> io::Result<Pages> {
        self.memory.pages()
    }

    fn variables(&self, _: &Image) -> Variables {
        Variables::default()
    }

    fn word_in_file(&self, _: &Mapping, _: u64) -> Option<u64> {
        None
    }

    fn pause(&self, _: Duration) {
        self.memory.edit(self.later_edits.take()).expect("there is memory");
    }
}

fn scan(edits: &[u8]) -> Result<Heap> {
    let (first, later) = edits.split_at((edits.len() / EDIT_BYTES).div_ceil(2) * EDIT_BYTES);
    let target = Fuzzed { memory: Memory::sound()?, later_edits: Cell::new(later) };
    target.memory.edit(first)?;
    let (pulse, allowance) = (&Pulse::new(&|_| ControlFlow::Continue(())), Allowance::of(64 << 20));
    Ok(Scan { target: &target, trace: None, pulse, allowance, with_holders: true }.run()?.heap)
}

pub(in crate::survey) fn run(edits: &[u8]) {
    let heap = match scan(edits) {
        Err(ScanFailure::TooLarge { .. }) => return,
        outcome => outcome.expect("there is memory"),
    };
    let holding = heap.holding.expect("holders were asked for");
    let reach = &holding.reach;
    assert_eq!(reach.blocks(), heap.blocks);
    assert_eq!(reach.lost_bytes + reach.held_bytes + reach.unknown_bytes, heap.bytes);
    assert_eq!(holding.paths.iter().map(|path| path.bytes).sum::<u64>(), heap.bytes);
    assert!(holding.has_verdict || reach.lost_blocks == 0);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sound_process_has_objects_of_both_kinds_and_blocks_both_held_and_lost() {
        let heap = scan(&[]).unwrap();
        let mut types: Vec<_> =
            heap.groups.iter().filter_map(|it| it.type_name.as_deref()).collect();
        types.sort_unstable();
        let holding = heap.holding.unwrap();
        assert_eq!((types, holding.passes), (vec!["Job", "type"], 2));
        assert!(holding.reach.held_blocks >= 2 && holding.reach.lost_blocks > 200);
    }
}
