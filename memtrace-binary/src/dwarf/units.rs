//! The units of one file. Each is parsed when it is first needed.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;

use gimli::{AttributeValue, DebugInfoOffset, Section, UnitHeader, UnitOffset, UnitType};

use super::ranges::{self, RangeIndex};
use super::sections::{Bytes, Sections};
use super::text;

/// An entry's name is sought through at most this many references, since they could form a loop.
const MAX_REFERENCES: u32 = 16;

pub(super) type Unit = gimli::Unit<Bytes>;

pub(super) struct Units {
    dwarf: Arc<gimli::Dwarf<Bytes>>,
    /// The files that `dwarf` reads.
    files: Vec<Sections>,
    supplement: Option<Box<Units>>,
    /// The offsets at which the units begin, in ascending order.
    offsets: Vec<usize>,
    parsed: RefCell<HashMap<usize, Option<Rc<Unit>>>>,
}

impl Units {
    #[expect(clippy::arc_with_non_send_sync, reason = "gimli holds a supplement in an `Arc`")]
    pub(super) fn new(dwarf: gimli::Dwarf<Bytes>, files: Vec<Sections>) -> Self {
        Self { files, ..Self::sharing(Arc::new(dwarf)) }
    }

    fn sharing(dwarf: Arc<gimli::Dwarf<Bytes>>) -> Self {
        Self {
            supplement: dwarf.sup.clone().map(|supplement| Box::new(Self::sharing(supplement))),
            offsets: headers(&dwarf).map(|header| header.offset().0).collect(),
            parsed: RefCell::default(),
            files: Vec::new(),
            dwarf,
        }
    }

    /// False once one of the files has been overwritten, since its names would be another program's.
    pub(super) fn is_intact(&self) -> bool {
        self.files.iter().all(Sections::is_intact)
    }

    pub(super) fn dwarf(&self) -> &gimli::Dwarf<Bytes> {
        &self.dwarf
    }

    /// The units that describe code, as opposed to types or shared entries. They are not kept.
    pub(super) fn compiled(&self, is_wanted: impl Fn(usize) -> bool) -> impl Iterator<Item = Unit> {
        let has_code = |header: &UnitHeader<Bytes>| {
            use UnitType::{Compilation, Skeleton, SplitCompilation};
            matches!(header.type_(), Compilation | Skeleton(_) | SplitCompilation(_))
        };
        headers(&self.dwarf)
            .filter(move |header| has_code(header) && is_wanted(header.offset().0))
            .filter_map(|header| self.dwarf.unit(header).ok())
    }

    /// The offset of the unit for each range of code. `.debug_aranges` tells that without any unit
    /// being parsed, but clang leaves its units out of that section.
    pub(super) fn by_address(&self) -> RangeIndex<usize> {
        let (mut listed, mut sets) = (Vec::new(), self.dwarf.debug_aranges.headers());
        while let Ok(Some(set)) = sets.next() {
            let mut entries = set.entries();
            while let Some(entry) = entries.next().transpose() {
                listed.extend(entry.map(|entry| (entry.range(), set.debug_info_offset().0)));
            }
        }
        let known: HashSet<usize> = listed.iter().map(|&(_, offset)| offset).collect();
        let others = self.compiled(|offset| !known.contains(&offset)).flat_map(|unit| {
            let offset = unit.header.offset().0;
            ranges::each(self.dwarf.unit_ranges(&unit)).map(move |range| (range, offset))
        });
        listed.into_iter().chain(others.take(self.most_ranges())).collect()
    }

    /// More ranges than this can come only from entries that share one long list, as no compiler's do.
    pub(super) fn most_ranges(&self) -> usize {
        let lists = &self.dwarf.ranges;
        let list_bytes =
            lists.debug_ranges().reader().len() + lists.debug_rnglists().reader().len();
        self.dwarf.debug_info.reader().len() / 4 + list_bytes / 2
    }

    /// The unit that begins at `offset`, or `None` if it is damaged.
    pub(super) fn at(&self, offset: usize) -> Option<Rc<Unit>> {
        let parse = || {
            let header = self.dwarf.debug_info.header_from_offset(DebugInfoOffset(offset)).ok()?;
            self.dwarf.unit(header).ok().map(Rc::new)
        };
        self.parsed.borrow_mut().entry(offset).or_insert_with(parse).clone()
    }

    /// The name of the function that an entry describes. A linker's name is preferred, since it has
    /// the namespaces in it.
    pub(super) fn name(&self, unit: &Unit, entry: UnitOffset) -> Option<String> {
        self.name_within(unit, entry, MAX_REFERENCES)
    }

    fn name_within(&self, unit: &Unit, entry: UnitOffset, references: u32) -> Option<String> {
        let entry = unit.entry(entry).ok()?;
        let names = [gimli::DW_AT_linkage_name, gimli::DW_AT_MIPS_linkage_name, gimli::DW_AT_name];
        let string = |name| self.dwarf.attr_string(unit, entry.attr_value(name)?).ok();
        if let Some(name) = names.into_iter().find_map(string) {
            return Some(text(&name));
        }
        let references = references.checked_sub(1)?;
        let origins = [gimli::DW_AT_abstract_origin, gimli::DW_AT_specification];
        let (units, target) = match origins.into_iter().find_map(|name| entry.attr_value(name))? {
            AttributeValue::UnitRef(entry) => return self.name_within(unit, entry, references),
            AttributeValue::DebugInfoRef(target) => (self, target),
            AttributeValue::DebugInfoRefSup(target) => (self.supplement.as_deref()?, target),
            _ => return None,
        };
        let after = units.offsets.partition_point(|&offset| offset <= target.0);
        let unit = units.at(*units.offsets[..after].last()?)?;
        units.name_within(&unit, target.to_unit_offset(&unit.header)?, references)
    }
}

fn headers(dwarf: &gimli::Dwarf<Bytes>) -> impl Iterator<Item = UnitHeader<Bytes>> {
    let mut headers = dwarf.units();
    std::iter::from_fn(move || headers.next().ok()?)
}
