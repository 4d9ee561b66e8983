//! Gives the frames of a profile small numbers, by the text that an analysis groups them under.

use std::collections::HashMap;

use crate::profile::{Frame, Profile, Sample, TRUNCATED};
use crate::record::CodeKind;

/// Numbers the distinct labels of a profile's frames, so that stacks compare by number.
pub(super) struct Labels {
    /// Every label by its number, with the kind of code of the first frame that had it.
    pub(super) all: Vec<(String, CodeKind)>,
    pub(super) numbers: HashMap<String, usize>,
    of_frame: Vec<usize>,
}

impl Labels {
    pub(super) const TRUNCATED: usize = 0;

    pub(super) fn new(profile: &Profile, label: impl Fn(&Frame) -> String) -> Self {
        let mut labels = Self { all: Vec::new(), numbers: HashMap::new(), of_frame: Vec::new() };
        labels.number(TRUNCATED.to_owned(), CodeKind::Native);
        labels.of_frame =
            profile.frames.iter().map(|frame| labels.number(label(frame), frame.kind)).collect();
        labels
    }

    pub(super) fn by_function(profile: &Profile) -> Self {
        Self::new(profile, |frame| frame.name().into_owned())
    }

    pub(super) fn number(&mut self, label: String, kind: CodeKind) -> usize {
        *self.numbers.entry(label).or_insert_with_key(|label| {
            self.all.push((label.clone(), kind));
            self.all.len() - 1
        })
    }

    /// The number of a frame's label, among labels that are [`Self::by_function`].
    pub(super) fn of_function(&self, frame: &Frame) -> Option<usize> {
        self.numbers.get(&*frame.name()).copied()
    }

    pub(super) fn text(&self, number: usize) -> &str {
        &self.all[number].0
    }

    /// The numbers of a stack's labels, outermost first.
    pub(super) fn of(&self, sample: &Sample) -> impl DoubleEndedIterator<Item = usize> {
        let frames = sample.frames.iter().filter_map(|&frame| self.of_frame.get(frame as usize));
        sample.cut.map(|_| Self::TRUNCATED).into_iter().chain(frames.copied())
    }
}
