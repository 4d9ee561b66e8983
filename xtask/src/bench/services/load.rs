//! The load generator. One thread sends fixed bytes over many connections, and parses nothing but
//! the end of each response, so that it needs much less CPU time than the service does.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

/// A service that answers nothing for this long has hung.
const PATIENCE_MILLISECONDS: u16 = 30_000;

/// How long an open loop may run over, to send the batches that a slow service has held up.
const OVERTIME: Duration = Duration::from_millis(100);

/// The timer's token in epoll. A connection's token is its index.
const TIMER: u64 = u64::MAX;

/// Requests that are sent in one write. A connection has at most one batch in flight.
pub(super) struct Batch {
    bytes: Vec<u8>,
    requests: u32,
    /// The last response ends with these bytes, which occur nowhere before.
    end: &'static [u8],
}

impl Batch {
    pub(super) fn new(requests: &[String], end: &'static str) -> Self {
        Self { bytes: requests.concat().into(), requests: requests.len() as u32, end: end.as_ref() }
    }
}

struct Connection {
    stream: TcpStream,
    response: Vec<u8>,
    /// When the batch in flight was due to be sent.
    due: Instant,
}

pub(super) struct Generator {
    batch: Batch,
    connections: Vec<Connection>,
    /// The connections with nothing in flight. They take turns, so that all of a service's threads work.
    idle: VecDeque<usize>,
    epoll: Epoll,
    timer: TimerFd,
    buffer: Vec<u8>,
}

impl Generator {
    pub(super) fn connect(port: u16, count: usize, batch: Batch) -> Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        // The timeout of `epoll_wait` counts whole milliseconds, which is too coarse for a schedule.
        let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
        epoll.add(&timer, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, TIMER))?;
        let mut connections = Vec::new();
        for index in 0..count {
            let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port))
                .with_context(|| format!("cannot connect to the service on port {port}"))?;
            stream.set_nodelay(true)?;
            epoll.add(&stream, EpollEvent::new(EpollFlags::EPOLLIN, index as u64))?;
            connections.push(Connection { stream, response: Vec::new(), due: Instant::now() });
        }
        let (idle, buffer) = ((0..count).collect(), vec![0; 1 << 16]);
        Ok(Self { batch, connections, idle, epoll, timer, buffer })
    }

    /// Keeps every connection busy for this long, and returns the requests per second.
    pub(super) fn closed_loop(&mut self, length: Duration) -> Result<f64> {
        let begun = Instant::now();
        let mut batches = 0;
        while begun.elapsed() < length {
            while self.send(begun)? {}
            self.receive(|_, _| batches += 1)?;
        }
        while self.is_waiting() {
            self.receive(|_, _| batches += 1)?;
        }
        Ok(f64::from(batches) * f64::from(self.batch.requests) / begun.elapsed().as_secs_f64())
    }

    /// Sends `rate` requests per second at even intervals, and returns the latency of each batch.
    ///
    /// A latency counts from when the batch was due. So a stall is charged to all the batches that
    /// it held up, including those which had to wait for a connection. If the service cannot keep
    /// up at all, some batches are never sent, and each of those is charged its wait so far.
    pub(super) fn open_loop(&mut self, rate: f64, length: Duration) -> Result<Vec<Duration>> {
        let interval = Duration::from_secs_f64(f64::from(self.batch.requests) / rate);
        let mut due = Instant::now();
        let end = due + length;
        let mut armed_for = None;
        let mut latencies = Vec::new();
        while due < end || self.is_waiting() {
            if due < end {
                let now = Instant::now();
                if now > end + OVERTIME {
                    latencies.push(now - due);
                    due += interval;
                    continue;
                }
                let wait = due.saturating_duration_since(now);
                if wait.is_zero() && self.send(due)? {
                    due += interval;
                    continue;
                }
                if !wait.is_zero() && armed_for.replace(due) != Some(due) {
                    self.timer.set(Expiration::OneShot(wait.into()), TimerSetTimeFlags::empty())?;
                }
            }
            self.receive(|due, answered| latencies.push(answered - due))?;
        }
        Ok(latencies)
    }

    fn is_waiting(&self) -> bool {
        self.idle.len() < self.connections.len()
    }

    /// Sends a batch, or returns false if every connection is busy.
    fn send(&mut self, due: Instant) -> Result<bool> {
        let Some(index) = self.idle.pop_front() else { return Ok(false) };
        self.connections[index].due = due;
        self.connections[index].stream.write_all(&self.batch.bytes)?;
        Ok(true)
    }

    /// Waits for input or for the timer. Tells `on_answer` when each batch that is now complete
    /// was due, and when it was answered.
    fn receive(&mut self, mut on_answer: impl FnMut(Instant, Instant)) -> Result<()> {
        let mut events = [EpollEvent::empty(); 64];
        let count = match self.epoll.wait(&mut events, PATIENCE_MILLISECONDS) {
            Err(Errno::EINTR) => return Ok(()),
            result => result?,
        };
        ensure!(count > 0, "the service has not answered for {PATIENCE_MILLISECONDS} ms");
        for token in events[..count].iter().map(EpollEvent::data).filter(|&token| token != TIMER) {
            let connection = &mut self.connections[token as usize];
            let length = connection.stream.read(&mut self.buffer)?;
            ensure!(length > 0, "the service closed a connection");
            connection.response.extend_from_slice(&self.buffer[..length]);
            if connection.response.ends_with(self.batch.end) {
                connection.response.clear();
                self.idle.push_back(token as usize);
                on_answer(connection.due, Instant::now());
            }
        }
        Ok(())
    }
}
