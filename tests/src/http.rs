//! Plain HTTP on loopback.

use std::net::TcpListener;

/// A port that was free a moment ago.
pub fn free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

pub fn agent() -> ureq::Agent {
    ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().into()
}

/// The status and the body; a status of 0 if nothing answers.
pub fn get(url: &str, token: Option<&str>) -> (u16, String) {
    let mut request = agent().get(url);
    if let Some(token) = token {
        request = request.header("Authorization", format!("Bearer {token}"));
    }
    let Ok(mut response) = request.call() else { return (0, String::new()) };
    (response.status().as_u16(), crate::text(&response.body_mut().read_to_vec().unwrap()))
}
