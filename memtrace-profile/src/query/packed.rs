//! A profile in a fraction of its usual memory, from which samples are unpacked one at a time.

use std::cmp::Reverse;

use regex::Regex;

use super::meter::{BLOCK_OVERHEAD, Charge};
use crate::Result;
use crate::profile::{Frame, Profile, Sample, Slice};
use crate::record::Cut;
use crate::trace::TraceId;

/// A stack of 100 frames takes about 170 bytes here, and 500 as a [`Sample`]. With its history it
/// takes about 300 bytes here, and 1,500 there.
pub struct PackedProfile {
    /// Everything but the samples.
    header: Profile,
    samples: PackedSamples,
}

/// The samples of a profile, and the charge for all of that profile's memory.
pub(super) struct PackedSamples {
    samples: Vec<PackedSample>,
    /// This comes last, so that the memory is freed before the meter hears of that.
    charge: Charge,
}

struct PackedSample {
    trace: TraceId,
    cut: Option<Cut>,
    value: u64,
    variance: f64,
    /// In LEB128: the number of frames, each frame, and then the fields of each slice of history.
    numbers: Box<[u8]>,
}

impl PackedSamples {
    /// What a sample takes beside its frames and history, which take at least a byte for each number.
    pub(super) const BYTES_EACH: usize = size_of::<PackedSample>() + BLOCK_OVERHEAD;

    pub(super) fn new(charge: Charge) -> Self {
        Self { samples: Vec::new(), charge }
    }

    pub(super) fn push(&mut self, sample: &Sample) -> Result<()> {
        let &Sample { trace, cut, value, variance, ref frames, ref history } = sample;
        let slices = history.iter().flat_map(|slice| {
            // A round float ends in zeros, which take no room once they come first.
            let variance = slice.kept_variance.to_bits().reverse_bits();
            [slice.seconds.into(), slice.held, slice.kept, variance, slice.freed_at_this_age]
        });
        let count = std::iter::once(frames.len() as u64);
        let numbers = pack(count.chain(frames.iter().map(|&frame| frame.into())).chain(slices));
        self.charge.add(Self::BYTES_EACH + numbers.len())?;
        self.samples.push(PackedSample { trace, cut, value, variance, numbers });
        Ok(())
    }

    /// Makes a profile of these samples, and of a `header` that has all the rest and its own `charge`.
    pub(super) fn finish(mut self, header: Profile, charge: Charge) -> PackedProfile {
        self.samples.sort_by_key(|sample| Reverse(sample.value));
        self.charge.absorb(charge);
        PackedProfile { header, samples: self }
    }
}

impl PackedSample {
    fn without_stack(&self) -> Sample {
        let &Self { trace, cut, value, variance, .. } = self;
        Sample { trace, cut, value, variance, ..Sample::default() }
    }

    fn unpack(self) -> Sample {
        let mut numbers = unpack(&self.numbers);
        let count = numbers.next().unwrap_or(0) as usize;
        let mut frames = Vec::with_capacity(count);
        frames.extend(numbers.by_ref().take(count).map(|frame| frame as u32));
        let history = std::iter::from_fn(|| {
            Some(Slice {
                seconds: numbers.next()? as u32,
                held: numbers.next()?,
                kept: numbers.next()?,
                kept_variance: f64::from_bits(numbers.next()?.reverse_bits()),
                freed_at_this_age: numbers.next()?,
            })
        });
        Sample { frames, history: history.collect(), ..self.without_stack() }
    }
}

impl PackedProfile {
    /// The profile without its samples.
    pub fn header(&self) -> &Profile {
        &self.header
    }

    pub(crate) fn sample_count(&self) -> usize {
        self.samples.samples.len()
    }

    /// The profile with samples that have their values, but no frames and no history.
    pub(crate) fn outline(&self) -> Profile {
        let samples = self.samples.samples.iter().map(PackedSample::without_stack).collect();
        Profile { samples, ..self.header.clone() }
    }

    /// Does what [`Profile::retain_matching`] does.
    pub(super) fn retain_matching(&mut self, pattern: &Regex, wanted: bool) {
        let matches: Vec<bool> =
            self.header.frames.iter().map(|frame| pattern.is_match(&frame.name())).collect();
        self.samples.samples.retain(|sample| {
            let mut numbers = unpack(&sample.numbers);
            let count = numbers.next().unwrap_or(0) as usize;
            numbers.take(count).any(|index| matches[index as usize]) == wanted
        });
    }

    /// The header, and the samples, largest first. The charge lasts until the iterator is dropped.
    pub fn into_parts(self) -> (Profile, impl Iterator<Item = Sample> + Send + use<>) {
        let PackedSamples { samples, charge } = self.samples;
        let samples = samples.into_iter().map(move |sample| {
            let _lives_with_the_iterator = &charge;
            sample.unpack()
        });
        (self.header, samples)
    }

    pub fn unpack(self) -> Profile {
        let (header, samples) = self.into_parts();
        Profile { samples: samples.collect(), ..header }
    }
}

/// The memory of a frame, and of its entries in the tables that number frames.
pub(crate) fn frame_bytes(frame: &Frame) -> usize {
    const TABLE_BYTES: usize = 96;
    let texts = [&frame.function, &frame.file, &frame.build_id].into_iter().flatten();
    let texts = texts.chain([&frame.library]).map(|text| text.len() + BLOCK_OVERHEAD);
    size_of::<Frame>() + TABLE_BYTES + texts.sum::<usize>()
}

pub(crate) fn pack(numbers: impl Iterator<Item = u64>) -> Box<[u8]> {
    let mut bytes = Vec::with_capacity(512);
    for number in numbers {
        leb128::write::unsigned(&mut bytes, number).expect("a vector takes any write");
    }
    // A copy of the exact size leaves no gap in the heap, as shrinking the vector would.
    bytes.as_slice().into()
}

pub(crate) fn unpack(mut bytes: &[u8]) -> impl Iterator<Item = u64> {
    std::iter::from_fn(move || leb128::read::unsigned(&mut bytes).ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samples_come_back_as_they_went_in_and_largest_first() {
        let slice = |held| Slice {
            seconds: u32::MAX,
            held,
            kept: 3,
            kept_variance: held as f64 / 7.0,
            freed_at_this_age: u64::MAX,
        };
        let small = Sample { value: 1, ..Sample::default() };
        let large = Sample {
            trace: TraceId(9),
            frames: vec![0, 127, 128, u32::MAX],
            cut: Some(Cut::TooDeep),
            value: u64::MAX,
            variance: 0.1,
            history: vec![slice(0), slice(1 << 40)],
        };
        let mut samples = PackedSamples::new(Charge::default());
        samples.push(&small).unwrap();
        samples.push(&large).unwrap();
        assert_eq!(
            samples.finish(Profile::default(), Charge::default()).unpack().samples,
            [large, small]
        );
    }
}
