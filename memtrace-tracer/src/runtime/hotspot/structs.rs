//! VMStructs: the tables in which HotSpot lists its own types and their fields.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};
use memtrace_common::memory::Memory;

use crate::target::TargetMemory;

pub(super) const VARIABLE_PREFIX: &str = "gHotSpotVM";

/// Real tables have about a thousand.
const MAX_ENTRIES: u64 = 10_000;
const MAX_SUPERCLASSES: usize = 16;

/// A number or a pointer in a structure.
#[derive(Clone, Copy, Debug)]
pub(super) struct Field {
    pub(super) offset: u64,
    pub(super) width: u64,
}

impl Field {
    pub(super) fn get(self, structure: u64, memory: &TargetMemory) -> Option<u64> {
        memory.number(structure.checked_add(self.offset)?, self.width)
    }

    /// The same field, of a structure that is itself the field `outer`.
    pub(super) fn within(self, outer: Self) -> Self {
        Self { offset: self.offset.wrapping_add(outer.offset), ..self }
    }
}

struct Member {
    type_name: String,
    offset: u64,
    /// 0 unless it is static.
    address: u64,
}

struct Type {
    superclass: Option<String>,
    size: u64,
}

pub(super) struct Structs {
    /// By `Class::field`.
    members: HashMap<String, Member>,
    types: HashMap<String, Type>,
}

impl Structs {
    pub(super) fn read(variables: &HashMap<String, u64>, memory: &TargetMemory) -> Result<Self> {
        let value = |name: String| {
            let name = format!("{VARIABLE_PREFIX}{name}");
            let value = variables.get(&name).and_then(|&address| memory.read(address));
            value.with_context(|| format!("{name} cannot be read"))
        };
        // Each table ends at an entry that names no type.
        let entries = |kind: &str| {
            let (start, stride) =
                (value(format!("{kind}s"))?, value(format!("{kind}EntryArrayStride"))?);
            let name = value(format!("{kind}EntryTypeNameOffset"))?;
            anyhow::Ok((0..MAX_ENTRIES).map_while(move |index| {
                let entry = start.wrapping_add(index.wrapping_mul(stride));
                Some((memory.string_at(entry.wrapping_add(name))?, move |at| {
                    entry.wrapping_add(at)
                }))
            }))
        };
        let column = |name: &str| value(format!("{name}Offset"));

        let (name, type_name) = (column("StructEntryFieldName")?, column("StructEntryTypeString")?);
        let (offset, address) = (column("StructEntryOffset")?, column("StructEntryAddress")?);
        let members = entries("Struct")?.filter_map(|(class, cell)| {
            let member = Member {
                type_name: memory.string_at(cell(type_name)).unwrap_or_default(),
                offset: memory.read(cell(offset))?,
                address: memory.read(cell(address))?,
            };
            Some((format!("{class}::{}", memory.string_at(cell(name))?), member))
        });
        let (superclass, size) = (column("TypeEntrySuperclassName")?, column("TypeEntrySize")?);
        let types = entries("Type")?.filter_map(|(name, cell)| {
            let (superclass, size) = (memory.string_at(cell(superclass)), memory.read(cell(size))?);
            Some((name, Type { superclass, size }))
        });
        Ok(Self { members: members.collect(), types: types.collect() })
    }

    /// Each name is a type and a member, at the offset or address that its byte gives; 255 leaves it out.
    #[cfg(feature = "fuzz")]
    pub(super) fn invented<'a>(names: impl Iterator<Item = (&'a str, u8)>) -> Self {
        let (mut members, mut types) = (HashMap::new(), HashMap::new());
        for (name, byte) in names.filter(|&(_, byte)| byte != u8::MAX) {
            let place = u64::from(byte);
            members.insert(
                name.to_owned(),
                Member { type_name: "PcDesc".to_owned(), offset: place, address: 512 + 8 * place },
            );
            types.insert(name.to_owned(), Type { superclass: None, size: place % 16 });
        }
        Self { members, types }
    }

    /// Fields move between a class and its superclasses from release to release.
    fn member(&self, path: &str) -> Result<&Member> {
        let (class, name) = path.split_once("::").unwrap_or_default();
        let classes = std::iter::successors(Some(class), |class| {
            self.types.get(*class)?.superclass.as_deref()
        });
        let found = classes
            .take(MAX_SUPERCLASSES)
            .find_map(|class| self.members.get(&format!("{class}::{name}")));
        found.with_context(|| format!("it has no {path}"))
    }

    pub(super) fn field(&self, path: &str) -> Result<Field> {
        let Member { type_name, offset, .. } = self.member(path)?;
        let type_name = type_name.trim_start_matches("volatile ").trim_start_matches("const ");
        let width = if type_name.ends_with('*') { 8 } else { self.size(type_name).unwrap_or(8) };
        Ok(Field { offset: *offset, width })
    }

    /// The first of these fields that this release has.
    pub(super) fn either(&self, first: &str, second: &str) -> Result<Field> {
        self.field(first).or_else(|_| self.field(second))
    }

    /// Of a static field.
    pub(super) fn address(&self, path: &str) -> Result<u64> {
        match self.member(path)?.address {
            0 => bail!("{path} has no address"),
            address => Ok(address),
        }
    }

    pub(super) fn size(&self, type_name: &str) -> Result<u64> {
        Ok(self.types.get(type_name).with_context(|| format!("it has no type {type_name}"))?.size)
    }
}
