//! Reads the type of a block: a C++ class through its vtable, or a Python type. Neither needs a symbol.

use foldhash::HashMap;
use memtrace_binary::{bounded_name, plain_type};

use crate::survey::heap::MAX_NAME_BYTES;
use crate::survey::heap::scan::Target;
use crate::survey::heap::terrain::modules::Modules;
use crate::survey::pages::Pages;

pub(super) type TypeId = u32;

const MAX_TYPES: usize = 1 << 14;
/// The cache of what addresses have turned out to be is emptied at this size.
const MAX_CACHED: usize = 1 << 15;
const MAX_MANGLED_BYTES: usize = 1024;
/// Opening a mapped file and reading it takes as long as this many reads of memory.
const FILE_READ_FUEL: u64 = 16;

/// The words of a `PyTypeObject` that are read, and the bit of its flags for objects that the collector tracks.
const OB_TYPE: u64 = 8;
const TP_NAME: u64 = 24;
const TP_FLAGS: u64 = 168;
const HAVE_GC: u64 = 1 << 14;
/// The flag of `type` and of the classes that derive from it.
const TYPE_SUBCLASS: u64 = 1 << 31;
/// A class that Python code has made is in the heap, in a block of at least this size.
const MIN_CLASS_BYTES: u64 = 800;

pub(in crate::survey) struct Types<'a> {
    target: &'a dyn Target,
    pages: &'a Pages,
    modules: &'a Modules,
    has_python: bool,
    names: Vec<String>,
    ids: HashMap<String, TypeId>,
    vtables: HashMap<u64, Option<TypeId>>,
    /// Each Python type also has whether the collector tracks its objects.
    classes: HashMap<u64, Option<(TypeId, bool)>>,
}

impl<'a> Types<'a> {
    pub(in crate::survey) fn new(
        target: &'a dyn Target,
        pages: &'a Pages,
        modules: &'a Modules,
    ) -> Self {
        let (names, ids, vtables, classes) = Default::default();
        Self {
            target,
            pages,
            modules,
            has_python: modules.have_python(),
            names,
            ids,
            vtables,
            classes,
        }
    }

    pub(super) fn into_names(self) -> Vec<String> {
        self.names
    }

    /// The type of a block that begins with `words`. `sizes` has the size of the block that each points to, or 0.
    #[inline]
    pub(in crate::survey) fn of(&mut self, words: &[u64], sizes: &[u64]) -> Option<TypeId> {
        self.has_python
            .then(|| self.python(words, sizes))
            .flatten()
            .or_else(|| self.cpp(*words.first()?))
    }

    #[inline]
    fn cpp(&mut self, vtable: u64) -> Option<TypeId> {
        self.modules.at(vtable).filter(|_| vtable.is_multiple_of(8))?;
        if let Some(&known) = self.vtables.get(&vtable) {
            return known;
        }
        let found = self.class_of_vtable(vtable).and_then(|name| self.number(&name));
        remember(&mut self.vtables, vtable, found)
    }

    /// In the Itanium ABI, a vtable's functions come after the object's offset in the whole, and its `type_info`.
    fn class_of_vtable(&self, vtable: u64) -> Option<String> {
        let offset = self.word_in_module(vtable.wrapping_sub(16))?;
        let info = self.word_in_module(vtable - 8).filter(|_| offset == 0)?;
        // A `type_info` has a vtable of its own, and then its name.
        self.modules.at(self.word_in_module(info)?)?;
        let name = self.word_in_module(info + 8)?;
        // Only a file's constants are read as text, so nothing that the process has stored can become a name.
        self.modules.constant_at(name)?;
        plain_type(&self.text(name)?)
    }

    /// An object's type comes after its count of references. The collector puts two words before that, and from
    /// 3.11 on two more may come first, for the object's attributes.
    fn python(&mut self, words: &[u64], sizes: &[u64]) -> Option<TypeId> {
        [1, 3, 5].into_iter().take_while(|&index| index < words.len()).find_map(|index| {
            let (count, class) = (words[index - 1], words[index]);
            // From 3.14 on, the top of the count's word has flags.
            let is_count = count as u32 != 0 && (count >> 32) as u16 == 0;
            let may_be_class = sizes[index] >= MIN_CLASS_BYTES || self.modules.at(class).is_some();
            (is_count && class.is_multiple_of(8) && may_be_class).then_some(())?;
            let found = self.classes.get(&class).copied().unwrap_or_else(|| {
                let found = self.python_class(class);
                remember(&mut self.classes, class, found)
            });
            found.filter(|&(_, is_tracked)| is_tracked == (index > 1)).map(|(id, _)| id)
        })
    }

    /// A type's own type is `type`, or a metaclass whose type is. Only `type` is its own type.
    fn python_class(&mut self, class: u64) -> Option<(TypeId, bool)> {
        let type_of = |object: u64| self.pages.word(object.wrapping_add(OB_TYPE));
        let name_of = |class: u64| self.text(self.pages.word(class.wrapping_add(TP_NAME)));
        let (meta, top) = (type_of(class), type_of(type_of(class)));
        let flags_of = |class: u64| self.pages.word(class.wrapping_add(TP_FLAGS));
        let is_type = self.modules.at(top).is_some()
            && type_of(top) == top
            && flags_of(meta) & TYPE_SUBCLASS != 0;
        let is_name =
            |name: &String| name.chars().all(|it| it.is_alphanumeric() || "._".contains(it));
        (is_type && name_of(top)? == "type").then_some(())?;
        let (name, flags) = (name_of(class).filter(is_name)?, flags_of(class));
        Some((self.number(&name)?, flags & HAVE_GC != 0))
    }

    fn number(&mut self, name: &str) -> Option<TypeId> {
        let name = bounded_name(name, MAX_NAME_BYTES).into_owned();
        if !self.ids.contains_key(&name) && self.names.len() < MAX_TYPES {
            self.ids.insert(name.clone(), self.names.len() as TypeId);
            self.names.push(name.clone());
        }
        self.ids.get(&name).copied()
    }

    /// A page of a file that the process has never touched is read from that file.
    fn word(&self, address: u64) -> Option<u64> {
        match self.pages.map().is_present(address) {
            true => Some(self.pages.word(address)),
            false if self.pages.fuel().spend(FILE_READ_FUEL) => {
                self.target.word_in_file(&self.modules.at(address)?.mapping, address)
            }
            false => None,
        }
    }

    fn word_in_module(&self, address: u64) -> Option<u64> {
        self.modules.at(address).and_then(|_| self.word(address))
    }

    fn text(&self, start: u64) -> Option<String> {
        let words = (start / 8..u64::MAX / 8).map_while(|index| self.word(8 * index));
        let bytes =
            words.flat_map(u64::to_ne_bytes).skip(start as usize % 8).take(MAX_MANGLED_BYTES);
        let bytes: Vec<u8> = bytes.take_while(|&byte| byte != 0).collect();
        String::from_utf8(bytes).ok().filter(|it| (1..MAX_MANGLED_BYTES).contains(&it.len()))
    }
}

fn remember<T: Copy>(cache: &mut HashMap<u64, T>, address: u64, found: T) -> T {
    if cache.len() >= MAX_CACHED {
        cache.clear();
    }
    *cache.entry(address).or_insert(found)
}
