//! Fetches debug files from the servers in `DEBUGINFOD_URLS`, on a thread of its own. TLS uses the
//! cryptography that the program has installed.

use std::fs::File;
use std::io::{self, Read};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use anyhow::Result;

const MAX_FILE_BYTES: u64 = 4 << 30;

pub(super) struct Debuginfod {
    requests: Sender<String>,
    /// Each request gets one answer, which has its build ID.
    answers: Receiver<(String, Option<File>)>,
}

impl Debuginfod {
    pub(super) fn from_environment() -> Option<Self> {
        let urls = std::env::var("DEBUGINFOD_URLS").ok()?;
        let servers: Vec<String> =
            urls.split_whitespace().filter(|url| url.contains("://")).map(str::to_owned).collect();
        servers.first()?;
        let (requests, queue) = mpsc::channel::<String>();
        let (replies, answers) = mpsc::channel();
        let work = move || {
            let agent = agent();
            for build_id in queue {
                let file = servers.iter().find_map(|server| {
                    let fetched = fetch(&agent, server, &build_id);
                    fetched
                        .inspect_err(|error| {
                            tracing::debug!("{server} gave no {build_id}: {error}")
                        })
                        .ok()
                });
                let _ = replies.send((build_id, file));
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
    pub(super) fn answers(
        &self,
        patience: Duration,
    ) -> impl Iterator<Item = (String, Option<File>)> {
        self.answers.recv_timeout(patience).into_iter().chain(self.answers.try_iter())
    }
}

fn agent() -> ureq::Agent {
    let config = ureq::Agent::config_builder()
        .timeout_connect(Some(Duration::from_secs(5)))
        .timeout_recv_response(Some(Duration::from_secs(90)))
        .timeout_global(Some(Duration::from_secs(900)));
    config.build().into()
}

fn fetch(agent: &ureq::Agent, server: &str, build_id: &str) -> Result<File> {
    let response = agent
        .get(format!("{}/buildid/{build_id}/debuginfo", server.trim_end_matches('/')))
        .call()?;
    let mut file = tempfile::tempfile()?;
    io::copy(&mut response.into_body().into_reader().take(MAX_FILE_BYTES), &mut file)?;
    Ok(file)
}
