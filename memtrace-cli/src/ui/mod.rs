//! `memtrace ui`: one page, served on loopback under a path that only its user knows.

mod answers;
mod overview;
mod panel;
mod stacks;
mod timeline;

use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::Router;
use axum::extract::{Path, Query, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use memtrace_profile::Error;
use subtle::ConstantTimeEq;
use tokio::net::TcpListener;
use tokio::task::JoinError;

use crate::selection::Selection;

const SCRIPT: &str = "text/javascript";
const FILES: [(&str, &str, &str); 11] = [
    ("", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("style.css", "text/css", include_str!("page/style.css")),
    ("app.js", SCRIPT, include_str!("page/app.js")),
    ("address.js", SCRIPT, include_str!("page/address.js")),
    ("controls.js", SCRIPT, include_str!("page/controls.js")),
    ("dom.js", SCRIPT, include_str!("page/dom.js")),
    ("overview.js", SCRIPT, include_str!("page/overview.js")),
    ("stacks.js", SCRIPT, include_str!("page/stacks.js")),
    ("draw.js", SCRIPT, include_str!("page/draw.js")),
    ("flame.js", SCRIPT, include_str!("page/flame.js")),
    ("timeline.js", SCRIPT, include_str!("page/timeline.js")),
];

#[derive(clap::Args)]
#[command(after_help = "\
It prints an address to open in a browser. The page starts with the selection given here, and can change it.

Examples:
  memtrace ui
  memtrace ui -i run.memtrace --port 8080    then, from a laptop: ssh -L 8080:127.0.0.1:8080 HOST")]
pub(crate) struct Ui {
    /// Serve the page on this port of 127.0.0.1 [default: any that is free]
    #[arg(long, default_value_t = 0, hide_default_value = true)]
    port: u16,
    #[command(flatten)]
    selection: Selection,
}

struct Site {
    token: String,
    /// What the page shows until its user chooses otherwise.
    selection: Selection,
}

impl Ui {
    pub(crate) fn run(self) -> Result<()> {
        drop(self.selection.open()?);
        let mut secret = [0; 16];
        getrandom::fill(&mut secret).context("cannot make a token")?;
        let token = format!("{:032x}", u128::from_ne_bytes(secret));
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, self.port)).await;
            let listener = listener.with_context(|| {
                format!("cannot listen on port {}. Choose another --port", self.port)
            })?;
            println!("http://{}/{token}/", listener.local_addr()?);
            eprintln!("Open that in a browser. Ctrl-C stops it.");
            let site = Arc::new(Site { token, selection: self.selection });
            Ok(axum::serve(listener, Router::new().route("/{*path}", get(serve)).with_state(site))
                .await?)
        })
    }
}

async fn serve(
    State(site): State<Arc<Site>>,
    Path(path): Path<String>,
    Query(parameters): Query<Vec<(String, String)>>,
) -> Response {
    let (token, name) = path.split_once('/').unwrap_or_default();
    if !bool::from(token.as_bytes().ct_eq(site.token.as_bytes())) {
        return (StatusCode::FORBIDDEN, "Use the whole address that `memtrace ui` printed.")
            .into_response();
    }
    let (kind, body) = match FILES.iter().find(|file| file.0 == name) {
        Some(&(_, kind, text)) => (kind, Ok(text.to_owned())),
        None => {
            let name = name.to_owned();
            let answer = tokio::task::spawn_blocking(move || {
                answers::to(&name, parameters, &site.selection)
            });
            let failed = |error: JoinError| Err(Error::Unavailable(error.to_string()));
            ("application/json", answer.await.unwrap_or_else(failed))
        }
    };
    let headers = [
        (
            header::CONTENT_SECURITY_POLICY,
            "default-src 'self'; img-src data:; frame-ancestors 'none'",
        ),
        (header::REFERRER_POLICY, "no-referrer"),
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    match body {
        Ok(body) => (headers, [(header::CONTENT_TYPE, kind)], body).into_response(),
        Err(error) => {
            let status = match error {
                Error::Unavailable(_) => StatusCode::SERVICE_UNAVAILABLE,
                Error::Invalid(_) | Error::NotCovered(_) | Error::Damaged(_) => {
                    StatusCode::BAD_REQUEST
                }
            };
            (status, headers, error.to_string()).into_response()
        }
    }
}
