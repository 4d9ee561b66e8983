//! A daemon as a [`Source`], for callers that are not asynchronous.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::time::Duration;

use memtrace_profile::profile::{Metric, Profile};
use memtrace_profile::query::{Filter, Query, ScanRequest, SurveyQuery};
use memtrace_profile::survey::Series;
use memtrace_profile::survey::heap::Progress;
use memtrace_profile::trace::{Summary, Timeline};
use memtrace_profile::{Error, Result, Source};
use tokio::runtime::{self, Runtime};
use tonic::metadata::{Ascii, MetadataValue};
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};
use tonic::{Code, Request, Response, Status, Streaming};

use crate::convert::error_of;
use crate::v1::memtrace_client::MemtraceClient;
use crate::{Address, Token, chunks, v1};

/// A daemon that answers no ping for this long is given up on, however long a query takes.
const PATIENCE: Duration = Duration::from_secs(10);

/// What a client shows a daemon, and what it trusts.
#[derive(Clone, Default)]
pub struct Credentials {
    pub token: Option<Token>,
    /// The PEM of a certificate authority. With one, TCP uses TLS.
    pub authority: Option<String>,
}

#[derive(Clone)]
struct Bearer(Option<MetadataValue<Ascii>>);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(value) = &self.0 {
            request.metadata_mut().insert("authorization", value.clone());
        }
        Ok(request)
    }
}

/// A daemon's answer to a request for fresh surveys, or for a scan.
pub enum Fresh {
    Taken(Vec<Series>),
    /// The client may only read, or has asked too often. This says which.
    Refused(String),
    /// The daemon is too old to know the request.
    Unknown,
}

pub struct Client {
    stub: MemtraceClient<InterceptedService<Channel, Bearer>>,
    runtime: Runtime,
}

impl Client {
    pub fn connect(
        address: &Address,
        Credentials { token, authority }: Credentials,
    ) -> io::Result<Self> {
        let bearer = token.map(|token| format!("Bearer {}", token.as_str()).parse()).transpose();
        let bearer = Bearer(bearer.map_err(|_| {
            io::Error::other(
                "the token has characters that cannot be sent in a header. Check MEMTRACE_TOKEN or \
                 --token-file",
            )
        })?);
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let endpoint = match address {
            Address::Unix(_) => Endpoint::try_from(address.to_string()),
            Address::Tcp { host_and_port, has_tls } if *has_tls || authority.is_some() => {
                let tls = match authority {
                    Some(pem) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)),
                    None => ClientTlsConfig::new().with_webpki_roots(),
                };
                Endpoint::try_from(format!("https://{host_and_port}"))
                    .and_then(|endpoint| endpoint.tls_config(tls))
            }
            Address::Tcp { host_and_port, .. } => {
                Endpoint::try_from(format!("http://{host_and_port}"))
            }
        };
        let endpoint = endpoint.map_err(cause)?.connect_timeout(PATIENCE);
        let endpoint = endpoint.http2_keep_alive_interval(PATIENCE).keep_alive_timeout(PATIENCE);
        let channel = runtime.block_on(endpoint.connect()).map_err(cause)?;
        let stub =
            MemtraceClient::with_interceptor(channel, bearer).max_decoding_message_size(usize::MAX);
        Ok(Self { stub, runtime })
    }

    pub fn start_trace(&self, pid: u32, gate: bool) -> Result<Vec<Summary>> {
        self.summaries(self.stub.clone().start_trace(v1::Target { pid, gate }))
    }

    pub fn stop_trace(&self, pid: u32) -> Result<Vec<Summary>> {
        self.summaries(self.stub.clone().stop_trace(v1::Target { pid, gate: false }))
    }

    /// Has the daemon survey a cgroup, or what `filter` selects, now.
    pub fn take_surveys(&self, filter: &Filter, cgroup: Option<&str>) -> Result<Fresh> {
        let request = v1::SurveyRequest {
            filter: Some(filter.clone().into()),
            cgroup: cgroup.map(str::to_owned),
        };
        match self.runtime.block_on(self.stub.clone().take_surveys(request)) {
            Err(status) if status.code() == Code::Unimplemented => Ok(Fresh::Unknown),
            Err(status)
                if matches!(status.code(), Code::PermissionDenied | Code::ResourceExhausted) =>
            {
                Ok(Fresh::Refused(status.message().to_owned()))
            }
            answer => self.series(answer).map(Fresh::Taken),
        }
    }

    /// Has the daemon scan a heap now. `observer` is told of the progress.
    pub fn scan_heap(&self, request: &ScanRequest, observer: impl Fn(Progress)) -> Result<Fresh> {
        let request = v1::ScanRequest::from(request.clone());
        let answer = match self.runtime.block_on(self.stub.clone().scan_heap(request)) {
            Err(status) if status.code() == Code::Unimplemented => return Ok(Fresh::Unknown),
            Err(status) if status.code() == Code::PermissionDenied => {
                return Ok(Fresh::Refused(status.message().to_owned()));
            }
            Err(status) if status.code() == Code::ResourceExhausted => {
                return Err(Error::Unavailable(status.message().to_owned()));
            }
            answer => answer,
        };
        let mut series = Vec::new();
        self.read_all(std::future::ready(answer), |v1::ScanMessage { progress, result }| {
            progress.map(Into::into).into_iter().for_each(&observer);
            result.into_iter().for_each(|message| chunks::merge_survey(&mut series, message));
        })?;
        Ok(Fresh::Taken(series))
    }

    fn series(
        &self,
        answer: Result<Response<Streaming<v1::SurveyMessage>>, Status>,
    ) -> Result<Vec<Series>> {
        let mut series = Vec::new();
        self.read_all(std::future::ready(answer), |message| {
            chunks::merge_survey(&mut series, message)
        })?;
        Ok(series)
    }

    fn summaries(
        &self,
        call: impl Future<Output = Result<Response<v1::Status>, Status>>,
    ) -> Result<Vec<Summary>> {
        let status = self.runtime.block_on(call).map_err(error_of)?.into_inner();
        Ok(status.traces.into_iter().map(Into::into).collect())
    }

    /// Each tick from now on, until the daemon stops.
    pub fn watch(&self, filter: &Filter) -> Result<impl Iterator<Item = Result<v1::Tick>>> {
        let call = self.runtime.block_on(self.stub.clone().watch(v1::Filter::from(filter.clone())));
        let mut stream = call.map_err(error_of)?.into_inner();
        Ok(std::iter::from_fn(move || {
            self.runtime.block_on(stream.message()).map_err(error_of).transpose()
        }))
    }

    /// Gets the heap's four profiles from an older daemon, which cannot give them as of one moment.
    ///
    /// What is in use is asked for first. Allocations that happen between the calls then only add to
    /// what was allocated, and do not make it look as if more were in use than was ever allocated.
    fn heap_profiles_one_by_one(&self, query: &Query) -> Result<Vec<Profile>> {
        let ask = |metric| self.profile(&Query { metric, ..query.clone() });
        let mut profiles: Vec<_> =
            Metric::HEAP.into_iter().rev().map(ask).collect::<Result<_>>()?;
        profiles.reverse();
        Ok(profiles)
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

/// tonic buries the reason, by which callers tell a stopped daemon from a forbidden one.
fn cause(error: tonic::transport::Error) -> io::Error {
    let chain =
        || std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    let kind = chain().find_map(|error| error.downcast_ref::<io::Error>()).map(io::Error::kind);
    io::Error::new(
        kind.unwrap_or(io::ErrorKind::Other),
        chain().last().unwrap_or(&error).to_string(),
    )
}

impl Source for Client {
    fn status(&self, filter: &Filter) -> Result<Vec<Summary>> {
        self.summaries(self.stub.clone().get_status(v1::Filter::from(filter.clone())))
    }

    fn profile(&self, query: &Query) -> Result<Profile> {
        let mut profile = Profile::default();
        let request = v1::Query::from(query.clone());
        self.read_all(self.stub.clone().get_profile(request), |chunk| {
            chunks::merge(&mut profile, chunk)
        })?;
        Ok(profile)
    }

    fn heap_profiles(&self, query: &Query) -> Result<Vec<Profile>> {
        let request = v1::Query::from(query.clone());
        let answer = self.runtime.block_on(self.stub.clone().get_heap_profiles(request));
        if answer.as_ref().is_err_and(|status| status.code() == Code::Unimplemented) {
            return self.heap_profiles_one_by_one(query);
        }
        let mut profiles = Vec::new();
        self.read_all(std::future::ready(answer), |chunk| {
            chunks::merge_into_series(&mut profiles, chunk)
        })?;
        if !profiles.iter().map(|profile| profile.metric).eq(Metric::HEAP) {
            return Err(Error::Unavailable(
                "the daemon did not send all four heap profiles. Try again".to_owned(),
            ));
        }
        Ok(profiles)
    }

    fn timelines(&self, query: &Query) -> Result<Vec<Timeline>> {
        let mut timelines = Vec::new();
        let request = v1::Query::from(query.clone());
        self.read_all(self.stub.clone().get_timeline(request), |timeline| {
            timelines.push(timeline.into())
        })?;
        Ok(timelines)
    }

    fn surveys(&self, question: &SurveyQuery) -> Result<Vec<Series>> {
        match self
            .runtime
            .block_on(self.stub.clone().get_surveys(v1::SurveyQuery::from(question.clone())))
        {
            Err(status) if status.code() == Code::Unimplemented => Ok(Vec::new()),
            answer => self.series(answer),
        }
    }

    fn recording(&self, query: &Query) -> Result<File> {
        let (mut file, mut written) =
            (tempfile::tempfile().map_err(Error::no_temporary_file)?, Ok(()));
        self.read_all(self.stub.clone().get_recording(v1::Query::from(query.clone())), |piece| {
            if written.is_ok() {
                written = file.write_all(&piece.bytes);
            }
        })?;
        written.and_then(|()| file.rewind()).map_err(Error::no_temporary_file)?;
        Ok(file)
    }
}
