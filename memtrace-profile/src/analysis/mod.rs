//! Conclusions from profiles. Each is a pure function, and a renderer shows it.

pub mod diff;
pub mod graph;
pub mod leaks;
pub mod top;
pub mod tree;

use std::collections::HashMap;

use crate::profile::{Frame, Profile, Sample, TRUNCATED};
use crate::record::CodeKind;

/// Numbers the distinct labels of a profile's frames, so that stacks compare by number.
struct Labels {
    /// Each with the kind of its first frame.
    all: Vec<(String, CodeKind)>,
    numbers: HashMap<String, usize>,
    of_frame: Vec<usize>,
}

impl Labels {
    const TRUNCATED: usize = 0;

    fn new(profile: &Profile, label: impl Fn(&Frame) -> String) -> Self {
        let mut labels = Self { all: Vec::new(), numbers: HashMap::new(), of_frame: Vec::new() };
        labels.number(TRUNCATED.to_owned(), CodeKind::Native);
        labels.of_frame =
            profile.frames.iter().map(|frame| labels.number(label(frame), frame.kind)).collect();
        labels
    }

    fn by_function(profile: &Profile) -> Self {
        Self::new(profile, |frame| frame.name().into_owned())
    }

    fn number(&mut self, label: String, kind: CodeKind) -> usize {
        *self.numbers.entry(label).or_insert_with_key(|label| {
            self.all.push((label.clone(), kind));
            self.all.len() - 1
        })
    }

    fn text(&self, number: usize) -> &str {
        &self.all[number].0
    }

    /// Outermost first.
    fn of(&self, sample: &Sample) -> impl DoubleEndedIterator<Item = usize> {
        let frames = sample.frames.iter().filter_map(|&frame| self.of_frame.get(frame as usize));
        sample.cut.map(|_| Self::TRUNCATED).into_iter().chain(frames.copied())
    }
}
