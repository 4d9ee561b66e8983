//! Splits large answers into messages that any client accepts.

use memtrace_profile::profile::{Profile, Sample};
use memtrace_profile::survey::Series;
use prost::Message;

use crate::v1;

/// A quarter of the usual limit, which leaves room for one item more.
const CHUNK_BYTES: usize = 1 << 20;

/// Moves items into a chunk's `list` until they run out, or the chunk's `bytes` say that it is full.
fn fill<T: Message>(list: &mut Vec<T>, items: &mut impl Iterator<Item = T>, bytes: &mut usize) {
    while *bytes <= CHUNK_BYTES
        && let Some(item) = items.next()
    {
        *bytes += item.encoded_len() + 4;
        list.push(item);
    }
}

/// The chunks of a profile whose samples are `samples`, and not its own. Each chunk is made only
/// when it is asked for.
pub fn profile_chunks(
    profile: Profile,
    samples: impl Iterator<Item = Sample>,
) -> impl Iterator<Item = v1::Profile> {
    let mut header = Some((&profile).into());
    let mut traces = profile.traces.into_iter().map(Into::into).fuse();
    let mut frames = profile.frames.into_iter().map(Into::into).fuse();
    let mut samples = samples.map(Into::into).fuse();
    std::iter::from_fn(move || {
        let (mut chunk, mut bytes) =
            (v1::Profile { header: header.take(), ..v1::Profile::default() }, 0);
        fill(&mut chunk.traces, &mut traces, &mut bytes);
        fill(&mut chunk.frames, &mut frames, &mut bytes);
        fill(&mut chunk.samples, &mut samples, &mut bytes);
        (chunk.header.is_some() || bytes > 0).then_some(chunk)
    })
}

pub fn tick_chunks(tick: v1::Tick) -> impl Iterator<Item = v1::Tick> {
    let v1::Tick { trace, point, frames, stacks, changes, missed } = tick;
    let (mut frames, mut stacks, mut changes) =
        (frames.into_iter(), stacks.into_iter(), changes.into_iter());
    let mut first = Some(v1::Tick { point, missed, ..v1::Tick::default() });
    std::iter::from_fn(move || {
        let (is_first, mut bytes) = (first.is_some(), 0);
        let mut chunk = v1::Tick { trace: trace.clone(), ..first.take().unwrap_or_default() };
        fill(&mut chunk.frames, &mut frames, &mut bytes);
        fill(&mut chunk.stacks, &mut stacks, &mut bytes);
        fill(&mut chunk.changes, &mut changes, &mut bytes);
        (is_first || bytes > 0).then_some(chunk)
    })
}

/// One message for each survey. The first of each series has its subject.
pub fn survey_messages(series: Vec<Series>) -> impl Iterator<Item = v1::SurveyMessage> {
    series.into_iter().flat_map(|Series { subject, surveys }| {
        let mut subject = Some(subject.into());
        surveys.into_iter().map(move |survey| v1::SurveyMessage {
            subject: subject.take(),
            survey: Some(survey.into()),
        })
    })
}

/// Adds one of those messages to the series that have come so far.
pub(crate) fn merge_survey(series: &mut Vec<Series>, message: v1::SurveyMessage) {
    series.extend(
        message.subject.map(|subject| Series { subject: subject.into(), surveys: Vec::new() }),
    );
    if let Some(last) = series.last_mut() {
        last.surveys.extend(message.survey.map(Into::into));
    }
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
    use memtrace_profile::profile::{Frame, Metric};
    use memtrace_profile::record::Cut;
    use memtrace_profile::trace::{End, EndReason, Losses, Trace, TraceId};

    use super::*;

    fn chunks(mut profile: Profile) -> impl Iterator<Item = v1::Profile> {
        let samples = std::mem::take(&mut profile.samples);
        profile_chunks(profile, samples.into_iter())
    }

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
        for chunk in chunks(profile.clone()) {
            assert!(chunk.encoded_len() < 2 << 20);
            merge(&mut merged, chunk);
        }
        assert!(merged == profile);

        let series = [profile.clone(), Profile::default(), profile];
        let mut merged = Vec::new();
        for chunk in series.iter().cloned().flat_map(chunks) {
            merge_into_series(&mut merged, chunk);
        }
        assert!(merged == series);
    }
}
