//! Gives the frames of a profile small numbers, by the text that an analysis groups them under.

use std::borrow::Cow;

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use crate::profile::{Frame, Profile, Sample, TRUNCATED};
use crate::record::CodeKind;

/// Numbers the distinct labels of a profile's frames, so that stacks compare by number.
pub(super) struct Labels<'a> {
    /// Every label at its number, with the kind of code of the first frame that had it.
    all: IndexMap<Cow<'a, str>, CodeKind, RandomState>,
    of_frame: Vec<u32>,
}

impl<'a> Labels<'a> {
    pub(super) const TRUNCATED: usize = 0;

    pub(super) fn new(profile: &'a Profile, label: impl Fn(&'a Frame) -> Cow<'a, str>) -> Self {
        let all = IndexMap::with_capacity_and_hasher(profile.frames.len(), RandomState::default());
        let mut labels = Self { all, of_frame: Vec::new() };
        labels.number(TRUNCATED.into(), CodeKind::Native);
        let number = |frame: &'a Frame| labels.number(label(frame), frame.kind) as u32;
        labels.of_frame = profile.frames.iter().map(number).collect();
        labels
    }

    pub(super) fn by_function(profile: &'a Profile) -> Self {
        Self::new(profile, Frame::name)
    }

    /// The number of a label. One that is new gets the next.
    pub(super) fn number(&mut self, label: Cow<'a, str>, kind: CodeKind) -> usize {
        let entry = self.all.entry(label);
        let number = entry.index();
        entry.or_insert(kind);
        number
    }

    pub(super) fn len(&self) -> usize {
        self.all.len()
    }

    pub(super) fn find(&self, label: &str) -> Option<usize> {
        self.all.get_index_of(label)
    }

    /// The number of the label of the frame with this index.
    pub(super) fn of_frame(&self, frame: u32) -> Option<u32> {
        self.of_frame.get(frame as usize).copied()
    }

    /// The number of a frame's label, among labels that are [`Self::by_function`].
    pub(super) fn of_function(&self, frame: &Frame) -> Option<usize> {
        self.find(&frame.name())
    }

    pub(super) fn text(&self, number: usize) -> &str {
        self.entry(number).0
    }

    pub(super) fn kind(&self, number: usize) -> CodeKind {
        *self.entry(number).1
    }

    fn entry(&self, number: usize) -> (&Cow<'a, str>, &CodeKind) {
        self.all.get_index(number).expect("these labels gave out the number")
    }

    /// Every label in the order of their numbers, with its kind of code.
    pub(super) fn into_all(self) -> impl Iterator<Item = (String, CodeKind)> {
        self.all.into_iter().map(|(label, kind)| (label.into_owned(), kind))
    }

    /// The numbers of a stack's labels, outermost first.
    pub(super) fn of(&self, sample: &Sample) -> impl DoubleEndedIterator<Item = usize> {
        let frames = sample.frames.iter().filter_map(|&frame| self.of_frame.get(frame as usize));
        sample.cut.map(|_| Self::TRUNCATED).into_iter().chain(frames.map(|&label| label as usize))
    }
}
