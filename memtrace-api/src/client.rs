//! A daemon as a [`Source`], for callers that are not asynchronous.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::time::Duration;

use memtrace_profile::profile::Profile;
use memtrace_profile::query::{Filter, Query};
use memtrace_profile::trace::{Summary, Timeline};
use memtrace_profile::{Error, Result, Source};
use tokio::runtime::{self, Runtime};
use tonic::transport::{Channel, Endpoint};
use tonic::{Response, Status, Streaming};

use crate::convert::error_of;
use crate::v1::memtrace_client::MemtraceClient;
use crate::{Address, chunks, v1};

/// A daemon that answers no ping for this long is given up on, however long a query takes.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Client {
    stub: MemtraceClient<Channel>,
    runtime: Runtime,
}

impl Client {
    pub fn connect(address: &Address) -> io::Result<Self> {
        let Address::Unix(path) = address;
        // tonic would bury the reason, by which callers tell a stopped daemon from a forbidden one.
        std::os::unix::net::UnixStream::connect(path)?;
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let endpoint = Endpoint::try_from(address.to_string()).map_err(io::Error::other)?;
        let endpoint = endpoint.http2_keep_alive_interval(PATIENCE).keep_alive_timeout(PATIENCE);
        let channel = runtime.block_on(endpoint.connect()).map_err(io::Error::other)?;
        Ok(Self {
            stub: MemtraceClient::new(channel).max_decoding_message_size(usize::MAX),
            runtime,
        })
    }

    /// Each tick from now on, until the daemon stops.
    pub fn watch(&self, filter: &Filter) -> Result<impl Iterator<Item = Result<v1::Tick>>> {
        let call = self.runtime.block_on(self.stub.clone().watch(v1::Filter::from(filter.clone())));
        let mut stream = call.map_err(error_of)?.into_inner();
        Ok(std::iter::from_fn(move || {
            self.runtime.block_on(stream.message()).map_err(error_of).transpose()
        }))
    }

    fn read_all<T>(
        &self,
        call: impl Future<Output = Result<Response<Streaming<T>>, Status>>,
        mut visit: impl FnMut(T),
    ) -> Result<()> {
        let read = async {
            let mut stream = call.await?.into_inner();
            while let Some(message) = stream.message().await? {
                visit(message);
            }
            Ok(())
        };
        self.runtime.block_on(read).map_err(error_of)
    }
}

impl Source for Client {
    fn status(&self, filter: &Filter) -> Result<Vec<Summary>> {
        let status =
            self.runtime.block_on(self.stub.clone().get_status(v1::Filter::from(filter.clone())));
        Ok(status.map_err(error_of)?.into_inner().traces.into_iter().map(Into::into).collect())
    }

    fn profile(&self, query: &Query) -> Result<Profile> {
        let mut profile = Profile::default();
        let request = v1::Query::from(query.clone());
        self.read_all(self.stub.clone().get_profile(request), |chunk| {
            chunks::merge(&mut profile, chunk)
        })?;
        Ok(profile)
    }

    fn timelines(&self, query: &Query) -> Result<Vec<Timeline>> {
        let mut timelines = Vec::new();
        let request = v1::Query::from(query.clone());
        self.read_all(self.stub.clone().get_timeline(request), |timeline| {
            timelines.push(timeline.into())
        })?;
        Ok(timelines)
    }

    fn recording(&self, query: &Query) -> Result<File> {
        let unavailable = |error| {
            Error::Unavailable(format!("cannot write a temporary file: {error}. Set TMPDIR"))
        };
        let (mut file, mut written) = (tempfile::tempfile().map_err(unavailable)?, Ok(()));
        self.read_all(self.stub.clone().get_recording(v1::Query::from(query.clone())), |piece| {
            if written.is_ok() {
                written = file.write_all(&piece.bytes);
            }
        })?;
        written.and_then(|()| file.rewind()).map_err(unavailable)?;
        Ok(file)
    }
}
