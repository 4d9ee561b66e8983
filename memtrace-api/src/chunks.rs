//! Splits large answers into messages that any client accepts.

use memtrace_profile::profile::Profile;
use prost::Message;

use crate::v1;

/// A quarter of the usual limit, which leaves room for one item more.
const CHUNK_BYTES: usize = 1 << 20;

struct Chunks<M> {
    messages: Vec<M>,
    blank: M,
    bytes: usize,
}

impl<M: Clone> Chunks<M> {
    fn add<T: Message>(
        &mut self,
        items: impl IntoIterator<Item = T>,
        list: fn(&mut M) -> &mut Vec<T>,
    ) {
        for item in items {
            if self.bytes > CHUNK_BYTES {
                self.messages.push(self.blank.clone());
                self.bytes = 0;
            }
            self.bytes += item.encoded_len() + 4;
            list(self.messages.last_mut().expect("there is always a first message")).push(item);
        }
    }
}

pub fn profile_chunks(profile: Profile) -> Vec<v1::Profile> {
    let first = v1::Profile { header: Some((&profile).into()), ..v1::Profile::default() };
    let mut chunks = Chunks { messages: vec![first], blank: v1::Profile::default(), bytes: 0 };
    chunks.add(profile.traces.into_iter().map(Into::into), |chunk| &mut chunk.traces);
    chunks.add(profile.frames.into_iter().map(Into::into), |chunk| &mut chunk.frames);
    chunks.add(profile.samples.into_iter().map(Into::into), |chunk| &mut chunk.samples);
    chunks.messages
}

pub fn tick_chunks(tick: v1::Tick) -> Vec<v1::Tick> {
    let v1::Tick { trace, point, frames, stacks, changes, missed } = tick;
    let blank = v1::Tick { trace, ..v1::Tick::default() };
    let mut chunks =
        Chunks { messages: vec![v1::Tick { point, missed, ..blank.clone() }], blank, bytes: 0 };
    chunks.add(frames, |chunk| &mut chunk.frames);
    chunks.add(stacks, |chunk| &mut chunk.stacks);
    chunks.add(changes, |chunk| &mut chunk.changes);
    chunks.messages
}

/// Adds a chunk to the profile that it is part of.
pub(crate) fn merge(profile: &mut Profile, chunk: v1::Profile) {
    if let Some(header) = chunk.header {
        *profile = header.into();
    }
    profile.traces.extend(chunk.traces.into_iter().map(Into::into));
    profile.frames.extend(chunk.frames.into_iter().map(Into::into));
    profile.samples.extend(chunk.samples.into_iter().map(Into::into));
}

/// Adds a chunk to a series of profiles, each of which begins with the chunk that has its header.
pub(crate) fn merge_into_series(profiles: &mut Vec<Profile>, chunk: v1::Profile) {
    if chunk.header.is_some() {
        profiles.push(Profile::default());
    }
    if let Some(profile) = profiles.last_mut() {
        merge(profile, chunk);
    }
}

#[cfg(test)]
mod tests {
    use memtrace_profile::profile::{Frame, Metric, Sample};
    use memtrace_profile::record::Cut;
    use memtrace_profile::trace::{End, EndReason, Losses, Trace, TraceId};

    use super::*;

    #[test]
    fn large_profiles_come_back_whole_from_small_messages() {
        let end = Some(End { at_ms: 5, reason: EndReason::Killed { signal: 9 } });
        let profile = Profile {
            metric: Metric::MappedSpace,
            losses: Losses::from_names([
                ("stacks".to_owned(), 3),
                ("from_the_future".to_owned(), 1),
            ]),
            traces: vec![Trace { id: TraceId(2), end, ..Trace::default() }],
            frames: (0..5000)
                .map(|offset| Frame { function: Some("f".repeat(900)), offset, ..Frame::default() })
                .collect(),
            samples: (0..9000)
                .map(|value| Sample {
                    frames: (0..200).collect(),
                    cut: Some(Cut::Lost),
                    value,
                    ..Sample::default()
                })
                .collect(),
            ..Profile::default()
        };
        let mut merged = Profile::default();
        for chunk in profile_chunks(profile.clone()) {
            assert!(chunk.encoded_len() < 2 << 20);
            merge(&mut merged, chunk);
        }
        assert!(merged == profile);

        let series = [profile.clone(), Profile::default(), profile];
        let mut merged = Vec::new();
        for chunk in series.iter().cloned().flat_map(profile_chunks) {
            merge_into_series(&mut merged, chunk);
        }
        assert!(merged == series);
    }
}
