//! Fetches debug files from the servers in `DEBUGINFOD_URLS`, on a thread of its own.

use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use memtrace_binary::SymbolFile;
use ureq::http::Uri;

use super::debug_cache::{DebugCache, StoreError};
use crate::https;

pub(super) enum Answer {
    Found(SymbolFile),
    /// No server has a file that can be used, and that will not change soon.
    Unavailable,
    /// A server could not be asked, or did not answer properly.
    Failed,
}

pub(super) struct Debuginfod {
    requests: Sender<String>,
    /// Each request gets one answer, which has its build ID.
    answers: Receiver<(String, Answer)>,
}

impl Debuginfod {
    pub(super) fn from_environment(cache: DebugCache) -> Option<Self> {
        let urls = std::env::var("DEBUGINFOD_URLS").ok()?;
        let urls = urls.split_whitespace().filter(|url| url.contains("://"));
        let mut servers: Vec<Server> = urls.map(Server::new).collect();
        servers.first()?;
        let (requests, queue) = mpsc::channel::<String>();
        let (replies, answers) = mpsc::channel();
        let work = move || {
            let agent = agent();
            for build_id in queue {
                let mut answer = Answer::Unavailable;
                for server in &mut servers {
                    match server.ask(&agent, &build_id, &cache) {
                        found @ Answer::Found(_) => {
                            answer = found;
                            break;
                        }
                        Answer::Failed => answer = Answer::Failed,
                        Answer::Unavailable => {}
                    }
                }
                let _ = replies.send((build_id, answer));
            }
        };
        thread::Builder::new().name("debuginfod".into()).spawn(work).ok()?;
        Some(Self { requests, answers })
    }

    /// Returns whether an answer will come.
    pub(super) fn request(&self, build_id: &str) -> bool {
        self.requests.send(build_id.to_owned()).is_ok()
    }

    /// The answers that have come, after waiting up to `patience` for the first.
    pub(super) fn answers(&self, patience: Duration) -> impl Iterator<Item = (String, Answer)> {
        self.answers.recv_timeout(patience).into_iter().chain(self.answers.try_iter())
    }
}

fn agent() -> ureq::Agent {
    let config = ureq::Agent::config_builder()
        .tls_config(https::tls_config())
        .timeout_connect(Some(Duration::from_secs(5)))
        .timeout_recv_response(Some(Duration::from_secs(90)))
        .timeout_global(Some(Duration::from_secs(900)));
    config.build().into()
}

struct Server {
    url: String,
    /// The problem that was logged last. It is not logged again until a file has arrived.
    logged: Option<String>,
}

impl Server {
    fn new(url: &str) -> Self {
        Self { url: url.trim_end_matches('/').to_owned(), logged: None }
    }

    fn ask(&mut self, agent: &ureq::Agent, build_id: &str, cache: &DebugCache) -> Answer {
        let response = match agent.get(format!("{}/buildid/{build_id}/debuginfo", self.url)).call()
        {
            Ok(response) => response.into_body(),
            Err(ureq::Error::StatusCode(404)) => return Answer::Unavailable,
            Err(error) => {
                self.log(https::explain(&error));
                return Answer::Failed;
            }
        };
        let length = response.content_length();
        match cache.store(build_id, response.into_reader(), length) {
            Ok(file) => {
                self.logged = None;
                Answer::Found(file)
            }
            Err(error) => {
                self.log(error.to_string());
                match error {
                    StoreError::Download(_) => Answer::Failed,
                    StoreError::WrongFile | StoreError::TooLarge(_) | StoreError::Disk { .. } => {
                        Answer::Unavailable
                    }
                }
            }
        }
    }

    fn log(&mut self, problem: String) {
        if self.logged.as_ref() != Some(&problem) {
            // The whole URL may hold a password.
            let uri = self.url.parse::<Uri>().unwrap_or_default();
            let host = uri.host().unwrap_or("a server in DEBUGINFOD_URLS");
            tracing::warn!("cannot fetch a debug file from {host} for now: {problem}");
            self.logged = Some(problem);
        }
    }
}
