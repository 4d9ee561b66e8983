//! Shares out the memory that answers may take, from the moment they are built until they are sent.
//!
//! Small answers are built side by side, out of a common pool. An answer that outgrows its part of
//! the pool needs the single turn for large answers. If another has the turn, the query drops what
//! it has built, waits, and begins again. So a query that waits holds no memory, no thread and no
//! view of the store.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use memtrace_profile::query::Meter;
use memtrace_profile::{Error, Result, units};
use memtrace_tracer::return_free_memory;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::ceiling::memory_ceiling;

/// A process has one memory limit, so its servers and its pusher share one room.
pub(crate) static ROOM: LazyLock<Arc<Room>> = LazyLock::new(|| Room::new(memory_ceiling));

/// How many bytes answers may take, as docs/security.md states.
#[derive(Clone, Copy)]
struct Limits {
    small: usize,
    pool: usize,
    large: usize,
}

impl Limits {
    /// Another quarter of the ceiling goes to debug files, and the rest is left for tracing.
    fn under(ceiling: usize) -> Self {
        Self { small: ceiling / 64, pool: ceiling / 16, large: ceiling / 8 * 3 }
    }
}

pub(crate) struct Room {
    ceiling: fn() -> usize,
    /// The bytes that small answers hold.
    pooled: AtomicUsize,
    turn: Arc<Semaphore>,
    /// Each query that waits for the turn holds a clone of this, so that the queries can be counted.
    queue: Arc<()>,
}

/// One answer's part of the room. It is given back when the last charge on it has been dropped.
pub(crate) struct Share {
    room: Arc<Room>,
    limits: Limits,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    bytes: usize,
    /// Without the turn, the bytes come from the pool.
    turn: Option<OwnedSemaphorePermit>,
    has_missed_turn: bool,
}

impl Room {
    pub(super) fn new(ceiling: fn() -> usize) -> Arc<Self> {
        let turn = Arc::new(Semaphore::new(1));
        Arc::new(Self { ceiling, pooled: AtomicUsize::new(0), turn, queue: Arc::new(()) })
    }

    /// Calls `build` with a share that is to meter all that it builds. If the answer turns out to be
    /// large while another has the turn, `build` is called once more, when the turn has come.
    pub(crate) async fn admit<T, F: Future<Output = Result<T>>>(
        self: &Arc<Self>,
        build: impl Fn(Arc<Share>) -> F,
    ) -> Result<(T, Arc<Share>)> {
        let mut turn = None;
        loop {
            let share = Arc::new(Share {
                room: Arc::clone(self),
                limits: Limits::under((self.ceiling)()),
                state: Mutex::new(State { turn, ..State::default() }),
            });
            match build(Arc::clone(&share)).await {
                Err(_) if share.state().has_missed_turn => drop(share),
                outcome => return Ok((outcome?, share)),
            }
            turn = self.wait_for_turn().await;
        }
    }

    /// Whoever holds the turn may take [`Self::large_bytes`].
    pub(super) async fn wait_for_turn(&self) -> Option<OwnedSemaphorePermit> {
        let _place = Arc::clone(&self.queue);
        Arc::clone(&self.turn).acquire_owned().await.ok()
    }

    pub(super) fn large_bytes(&self) -> usize {
        Limits::under((self.ceiling)()).large
    }
}

impl Share {
    /// Whether a query is waiting that might go ahead if this answer were given up.
    pub(super) fn is_in_the_way(&self) -> bool {
        let Room { pooled, queue, .. } = &*self.room;
        let is_pool_low = pooled.load(SeqCst) > self.limits.pool - self.limits.small;
        Arc::strong_count(queue) > 1 && (self.state().turn.is_some() || is_pool_low)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn take_from_pool(&self, bytes: usize) -> bool {
        let add = |pooled| Some(pooled + bytes).filter(|&sum| sum <= self.limits.pool);
        self.room.pooled.try_update(SeqCst, SeqCst, add).is_ok()
    }
}

impl Meter for Share {
    fn take(&self, bytes: usize) -> Result<()> {
        let mut state = self.state();
        let total = state.bytes.saturating_add(bytes);
        if total > self.limits.large {
            return Err(too_large(self.limits.large));
        }
        if state.turn.is_none() && !(total <= self.limits.small && self.take_from_pool(bytes)) {
            let Ok(turn) = Arc::clone(&self.room.turn).try_acquire_owned() else {
                state.has_missed_turn = true;
                return Err(Error::Unavailable("another large answer has the turn".to_owned()));
            };
            state.turn = Some(turn);
            self.room.pooled.fetch_sub(state.bytes, SeqCst);
        }
        state.bytes = total;
        Ok(())
    }

    fn give_back(&self, bytes: usize) {
        let mut state = self.state();
        state.bytes -= bytes;
        if state.turn.is_none() {
            self.room.pooled.fetch_sub(bytes, SeqCst);
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let state = self.state();
        if state.turn.is_none() {
            self.room.pooled.fetch_sub(state.bytes, SeqCst);
            return;
        }
        // The next large answer may be built on another thread, whose heap cannot use what this one
        // has freed. So that goes back to the system before the turn is passed on.
        return_free_memory();
    }
}

/// The refusal is `Invalid`, since to ask the same again would not help.
fn too_large(limit: usize) -> Error {
    Error::Invalid(format!(
        "the answer would take more than {} of memtraced's memory, which is the limit for one query. \
         Ask for fewer processes with --pid, --name or --trace, or for a shorter time with --since \
         and --until. Or read the daemon's data directory with -i, which has no limit, or give \
         memtraced more memory",
        units::bytes(limit as u64)
    ))
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;

    use super::*;

    /// Under this ceiling a small answer has 10 bytes, the pool 40, and a large answer 240.
    fn room() -> Arc<Room> {
        Room::new(|| 640)
    }

    async fn answer(room: &Arc<Room>, bytes: usize) -> Result<Arc<Share>> {
        let build = |share: Arc<Share>| async move { (0..bytes).try_for_each(|_| share.take(1)) };
        Ok(room.admit(build).await?.1)
    }

    fn at_once(room: &Arc<Room>, bytes: usize) -> Arc<Share> {
        answer(room, bytes).now_or_never().expect("it has to wait").unwrap()
    }

    #[test]
    fn a_large_answer_holds_up_the_next_large_one_and_no_small_one() {
        let room = room();
        let first = at_once(&room, 240);
        assert!(!first.is_in_the_way());
        let mut second = pin!(answer(&room, 11));
        assert!(second.as_mut().now_or_never().is_none());
        assert_eq!(room.pooled.load(SeqCst), 0);
        assert!(first.is_in_the_way() && !at_once(&room, 10).is_in_the_way());
        drop(first);
        assert_eq!(second.now_or_never().unwrap().unwrap().state().bytes, 11);
    }

    #[test]
    fn small_answers_that_have_not_been_sent_cannot_pile_up() {
        let room = room();
        let unsent = [10; 5].map(|bytes| at_once(&room, bytes));
        assert!(answer(&room, 1).now_or_never().is_none());
        drop(unsent);
        assert_eq!((room.pooled.load(SeqCst), room.turn.available_permits()), (0, 1));
    }

    #[test]
    fn an_answer_that_is_known_to_be_too_large_is_refused_without_waiting() {
        let room = room();
        let _other = at_once(&room, 240);
        let refusal = room.admit(|share| async move { share.take(241) }).now_or_never().unwrap();
        assert!(matches!(refusal, Err(Error::Invalid(text)) if text.contains("240 B")));
    }
}
