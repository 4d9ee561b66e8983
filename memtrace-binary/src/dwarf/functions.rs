//! The functions of one unit, and the calls that were inlined into them.

use std::rc::Rc;

use gimli::{AttributeValue, DebuggingInformationEntry, DwTag, UnitOffset};

use super::lines::Position;
use super::ranges::{self, RangeIndex};
use super::sections::Bytes;
use super::units::{Unit, Units};

/// No compiler inlines calls more deeply than this.
const MAX_CALLS: usize = 1024;

type Entry = DebuggingInformationEntry<Bytes>;

/// A function that is running at some address.
#[derive(Default)]
pub(super) struct Call {
    pub(super) name: String,
    /// Only an inlined call has this.
    pub(super) called_from: Option<Position>,
}

pub(super) struct Functions {
    units: Rc<Units>,
    unit: Rc<Unit>,
    by_address: RangeIndex<UnitOffset>,
}

impl Functions {
    /// `unit` is one of `units`.
    pub(super) fn parse(units: Rc<Units>, unit: Rc<Unit>) -> Self {
        let ranges = entries_with_code(&unit, None, gimli::DW_TAG_subprogram).flat_map(|entry| {
            let offset = entry.offset();
            ranges::each(units.dwarf().die_ranges(&unit, &entry)).map(move |range| (range, offset))
        });
        let by_address = ranges.take(units.most_ranges()).collect();
        Self { units, unit, by_address }
    }

    /// The function at `address`, then each one inlined there.
    pub(super) fn at(&self, address: u64) -> Vec<Call> {
        let function = self.by_address.containing(address).next();
        let Some(&function) = function.filter(|_| self.units.is_intact()) else {
            return Vec::new();
        };
        let name = |entry| self.units.name(&self.unit, entry).unwrap_or_default();
        let holds_address = |entry: &Entry| {
            let mut ranges = ranges::each(self.units.dwarf().die_ranges(&self.unit, entry));
            ranges.any(|range| (range.begin..range.end).contains(&address))
        };
        // An entry comes before those that are nested in it, so the calls come outermost first.
        let inlined =
            entries_with_code(&self.unit, Some(function), gimli::DW_TAG_inlined_subroutine)
                .filter(holds_address)
                .map(|entry| Call { name: name(entry.offset()), called_from: call_site(&entry) });
        let outermost = Call { name: name(function), called_from: None };
        std::iter::once(outermost).chain(inlined).take(MAX_CALLS).collect()
    }
}

fn call_site(entry: &Entry) -> Option<Position> {
    let AttributeValue::FileIndex(file) = entry.attr_value(gimli::DW_AT_call_file)? else {
        return None;
    };
    let line = entry.attr(gimli::DW_AT_call_line).and_then(|line| line.udata_value());
    Some(Position::new(file, line.unwrap_or(0)))
}

/// The entries with this tag that have addresses, under `root` or else in the whole unit. All other
/// entries are skipped without being parsed.
fn entries_with_code(
    unit: &Unit,
    root: Option<UnitOffset>,
    tag: DwTag,
) -> impl Iterator<Item = Entry> {
    let mut entries = unit.entries_raw(root).ok();
    std::iter::from_fn(move || {
        loop {
            let rest = entries.as_mut().filter(|rest| !rest.is_empty())?;
            let (offset, mut is_wanted) = (rest.next_offset(), false);
            if let Some(shape) = rest.read_abbreviation().ok()? {
                let mut names = shape.attributes().iter().map(|attribute| attribute.name());
                is_wanted = shape.tag() == tag
                    && names.any(|name| name == gimli::DW_AT_low_pc || name == gimli::DW_AT_ranges);
                rest.skip_attributes(shape.attributes()).ok()?;
            }
            // The depth counts from the root, so at 0 the next entry is no longer under it.
            entries.take_if(|rest| rest.next_depth() <= 0);
            if is_wanted {
                return unit.entry(offset).ok();
            }
        }
    })
}
