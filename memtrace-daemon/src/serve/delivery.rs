//! Hands an answer to its client message by message, and takes it away from a client that stalls.

use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use prost::Message;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio_stream::Stream;
use tonic::Status;

use super::room::Share;

/// A client is late once it has paused for this long, or has used that up by reading too slowly.
const LONGEST_PAUSE: Duration = Duration::from_secs(20);
const SLOWEST_BYTES_PER_SECOND: f64 = (512 << 10) as f64;
/// A late client keeps its answer for this long, as long as no other query needs the memory.
const LONGEST_DELAY: Duration = Duration::from_secs(300);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// A connection buffers a message or two of each answer, which cannot be taken away again. So only
/// this many answers that are longer than [`SHORT_BYTES`] may be on their way.
const MAX_LONG_ANSWERS: usize = 32;
const SHORT_BYTES: usize = 256 << 10;
static LONG_ANSWERS: Semaphore = Semaphore::const_new(MAX_LONG_ANSWERS);

pub(super) struct Delivery<T> {
    progress: Arc<Mutex<Progress<T>>>,
    sent_bytes: usize,
    long_answer: Option<SemaphorePermit<'static>>,
}

enum Progress<T> {
    /// The messages come first, so that they are freed before their share is given back.
    Sending {
        messages: Box<dyn Iterator<Item = Result<T, Status>> + Send>,
        share: Arc<Share>,
        due: Instant,
    },
    TakenAway,
    Over,
}

impl<T: 'static> Delivery<T> {
    /// Each message is made only when the client is ready for it. `share` covers those still to come.
    pub(super) fn new(
        messages: impl Iterator<Item = Result<T, Status>> + Send + 'static,
        share: Arc<Share>,
    ) -> Self {
        let (messages, due) = (Box::new(messages), Instant::now() + LONGEST_PAUSE);
        let progress = Arc::new(Mutex::new(Progress::Sending { messages, share, due }));
        // Nothing polls the stream of a stalled client, so the deadline needs a task of its own.
        tokio::spawn(enforce_deadline(Arc::downgrade(&progress)));
        Self { progress, sent_bytes: 0, long_answer: None }
    }
}

async fn enforce_deadline<T>(progress: Weak<Mutex<Progress<T>>>) {
    loop {
        tokio::time::sleep(CHECK_INTERVAL).await;
        let Some(progress) = progress.upgrade() else { return };
        lock(&progress).take_away_if_late(Instant::now());
    }
}

fn lock<T>(progress: &Mutex<Progress<T>>) -> MutexGuard<'_, Progress<T>> {
    progress.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<T> Progress<T> {
    fn take_away_if_late(&mut self, now: Instant) {
        if let Self::Sending { share, due, .. } = self
            && now > *due
            && (share.is_in_the_way() || now > *due + LONGEST_DELAY)
        {
            tracing::warn!(
                "a client is too slow to read the answer to its query, so memtraced has dropped \
                 that answer"
            );
            *self = Self::TakenAway;
        }
    }
}

impl<T: Message> Progress<T> {
    /// The next message, and its length.
    fn next(&mut self, now: Instant) -> Option<Result<(T, usize), Status>> {
        let next = match self {
            Self::Sending { messages, due, .. } => messages.next().map(|message| {
                let message = message?;
                let bytes = message.encoded_len();
                let earned = Duration::from_secs_f64(bytes as f64 / SLOWEST_BYTES_PER_SECOND);
                *due = (now.max(*due) + earned).min(now + LONGEST_PAUSE);
                Ok((message, bytes))
            }),
            Self::TakenAway => Some(Err(Status::failed_precondition(
                "the answer was read too slowly, and memtraced has dropped it to free its memory. \
                 Ask again, or ask for less with --pid or --since",
            ))),
            Self::Over => None,
        };
        if !matches!(next, Some(Ok(_))) {
            *self = Self::Over;
        }
        next
    }
}

impl<T: Message> Stream for Delivery<T> {
    type Item = Result<T, Status>;

    fn poll_next(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Some((message, bytes)) = lock(&self.progress).next(Instant::now()).transpose()? else {
            return Poll::Ready(None);
        };
        self.sent_bytes += bytes;
        if self.sent_bytes > SHORT_BYTES && self.long_answer.is_none() {
            self.long_answer = LONG_ANSWERS.try_acquire().ok();
            if self.long_answer.is_none() {
                *lock(&self.progress) = Progress::Over;
                return Poll::Ready(Some(Err(Status::resource_exhausted(format!(
                    "memtraced is still sending large answers to {MAX_LONG_ANSWERS} other clients, \
                     which is its limit. Try again in a moment"
                )))));
            }
        }
        Poll::Ready(Some(Ok(message)))
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;
    use memtrace_profile::query::Meter;

    use super::*;
    use crate::serve::room::Room;

    async fn large_share(room: &Arc<Room>) -> Arc<Share> {
        room.admit(|share| async move { share.take(200) }).await.unwrap().1
    }

    /// A large answer that never ends. Each of its messages earns its reader two seconds.
    fn sending(room: &Arc<Room>, start: Instant) -> Progress<Vec<u8>> {
        Progress::Sending {
            messages: Box::new(std::iter::repeat_with(|| Ok(vec![1; 1 << 20]))),
            share: large_share(room).now_or_never().unwrap(),
            due: start + LONGEST_PAUSE,
        }
    }

    #[test]
    fn a_reader_keeps_its_answer_from_a_waiting_query_only_while_it_keeps_up() {
        for (pause, keeps_up) in [(1, true), (5, false), (30, false)] {
            let (room, mut now) = (Room::new(|| 640), Instant::now());
            let mut progress = sending(&room, now);
            let mut waiting = pin!(large_share(&room));
            assert!(waiting.as_mut().now_or_never().is_none());
            let is_whole = (0..50).all(|_| {
                now += Duration::from_secs(pause);
                progress.take_away_if_late(now);
                progress.next(now).unwrap().is_ok()
            });
            assert_eq!(is_whole, keeps_up, "{pause}");
            assert_eq!(waiting.now_or_never().is_none(), keeps_up, "{pause}");
        }
    }

    #[test]
    fn with_no_query_waiting_a_stalled_reader_has_minutes_and_then_gets_an_error() {
        let start = Instant::now();
        let mut progress = sending(&Room::new(|| 640), start);
        progress.take_away_if_late(start + LONGEST_DELAY);
        assert!(matches!(progress, Progress::Sending { .. }));
        progress.take_away_if_late(start + 2 * LONGEST_DELAY);
        assert!(progress.next(start).unwrap().is_err() && progress.next(start).is_none());
    }
}
