//! Who may read, and who may start and stop traces.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use anyhow::{Result, anyhow, ensure};
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Router};
use memtrace_api::Token;
use subtle::ConstantTimeEq;

use super::options::Options;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Right {
    Read,
    Control,
}

/// The other end of a connection.
#[derive(Default)]
pub(super) struct Peer {
    /// What a Unix socket's permissions and credentials give it.
    pub(super) right: Option<Right>,
    pub(super) has_been_let_in: AtomicBool,
}

impl Peer {
    pub(super) fn is_stranger(&self) -> bool {
        self.right.is_none() && !self.has_been_let_in.load(SeqCst)
    }
}

#[derive(Clone)]
pub(super) struct Guard {
    tokens: Arc<[(Token, Right)]>,
    of_anyone: Option<Right>,
}

impl Guard {
    pub(super) fn new(options: &Options) -> Result<Self> {
        let given = options.token.as_deref().map(|text| {
            text.parse()
                .map_err(|problem| format!("cannot use --token or MEMTRACED_TOKEN: {problem}"))
        });
        let reading = options.token_file.as_deref().map(Token::read).or(given);
        let control = options.control_token_file.as_deref().map(Token::read);
        let tokens: Arc<[_]> = [(reading, Right::Read), (control, Right::Control)]
            .into_iter()
            .filter_map(|(token, right)| Some(token?.map(|token| (token, right))))
            .collect::<Result<_, _>>()
            .map_err(|problem| anyhow!(problem))?;
        ensure!(
            !matches!(&*tokens, [a, b] if a.0 == b.0),
            "the control token must differ from the token for reading. Put a different one in \
             --control-token-file"
        );
        Ok(Self { tokens, of_anyone: options.no_auth.then_some(Right::Read) })
    }

    /// Each request that is let through carries its [`Right`].
    pub(super) fn protect(&self, routes: Router) -> Router {
        routes.layer(middleware::from_fn_with_state(self.clone(), check))
    }

    fn right(&self, request: &Request) -> Option<Right> {
        let header = str::from_utf8(request.headers().get(header::AUTHORIZATION)?.as_bytes());
        let (scheme, shown) = header.ok()?.split_once(' ')?;
        let shown: Token = shown.parse().ok()?;
        let is_shown = |token: &Token| {
            scheme.eq_ignore_ascii_case("bearer")
                && token.as_str().as_bytes().ct_eq(shown.as_str().as_bytes()).into()
        };
        self.tokens.iter().find(|(token, _)| is_shown(token)).map(|&(_, right)| right)
    }
}

async fn check(
    State(guard): State<Guard>,
    Extension(peer): Extension<Arc<Peer>>,
    mut request: Request,
    next: Next,
) -> Response {
    let is_grpc = request
        .headers()
        .get(header::CONTENT_TYPE)
        .is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"));
    match guard.right(&request).max(peer.right).max(guard.of_anyone) {
        Some(right) => {
            peer.has_been_let_in.store(true, SeqCst);
            request.extensions_mut().insert(right);
        }
        None if request.uri().path() == "/healthz" => {}
        None if is_grpc => {
            return tonic::Status::unauthenticated(
                "the daemon wants its token, and got none or a wrong one. Set MEMTRACE_TOKEN to \
                 it, or give --token-file",
            )
            .into_http();
        }
        None => {
            let advice = "send the daemon's token, as `Authorization: Bearer TOKEN`\n";
            return (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], advice)
                .into_response();
        }
    }
    next.run(request).await
}
