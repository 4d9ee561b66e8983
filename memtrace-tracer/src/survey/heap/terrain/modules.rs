//! Finds the program or the library in which an address lies.

use std::ops::Range;

use crate::model::Mapping;
use crate::survey::images::{Image, may_be_python};

/// One mapping of a program or a library.
pub(in crate::survey) struct Module {
    pub(in crate::survey) mapping: Mapping,
    pub(in crate::survey) file_name: String,
    pub(in crate::survey) is_program: bool,
}

pub(in crate::survey) struct Modules {
    /// These ascend.
    all: Vec<Module>,
    span: Range<u64>,
}

impl Modules {
    pub(in crate::survey) fn new(all: Vec<Module>) -> Self {
        let ends = all.first().zip(all.last());
        let span = ends
            .map_or(0..0, |(first, last)| first.mapping.range.start.0..last.mapping.range.end.0);
        Self { all, span }
    }

    pub(in crate::survey) fn of(images: &[Image]) -> Self {
        let of_one = |image: &Image, mapping: &Mapping| Module {
            mapping: mapping.clone(),
            file_name: image.name.clone(),
            is_program: image.is_program,
        };
        Self::new(
            images
                .iter()
                .flat_map(|image| image.mappings().iter().map(|it| of_one(image, it)))
                .collect(),
        )
    }

    #[inline]
    pub(in crate::survey) fn at(&self, address: u64) -> Option<&Module> {
        self.span.contains(&address).then_some(())?;
        let index = self.all.partition_point(|module| module.mapping.range.end.0 <= address);
        self.all.get(index).filter(|module| module.mapping.range.start.0 <= address)
    }

    /// The module of `address`, if the process cannot have written there since it was loaded.
    pub(in crate::survey) fn constant_at(&self, address: u64) -> Option<&Module> {
        self.at(address).filter(|module| !module.mapping.is_writable)
    }

    pub(in crate::survey) fn have_python(&self) -> bool {
        self.all.iter().any(|module| may_be_python(&module.file_name))
    }
}
