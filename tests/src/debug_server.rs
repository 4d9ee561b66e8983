//! A debuginfod server that fails when it is told to, which the real one cannot be.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::{fs, thread};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Up,
    /// It answers 503.
    Unavailable,
    /// It closes the connection in the middle of the file.
    BreaksOff,
}

pub struct DebugServer {
    port: u16,
    /// The path of the file for each build ID.
    files: HashMap<String, String>,
    /// Its health now, and its health at each request for one of its files.
    state: Mutex<(Health, Vec<Health>)>,
}

impl DebugServer {
    pub fn start(files: impl IntoIterator<Item = (String, String)>, health: Health) -> Arc<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Arc::new(Self {
            port: listener.local_addr().unwrap().port(),
            files: files.into_iter().collect(),
            state: Mutex::new((health, Vec::new())),
        });
        let serving = Arc::clone(&server);
        thread::spawn(move || {
            listener.incoming().flatten().for_each(|stream| _ = serving.answer(&stream))
        });
        server
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    pub fn set_health(&self, health: Health) {
        self.state.lock().unwrap().0 = health;
    }

    /// How many requests for its files have found it in this health.
    pub fn requests(&self, health: Health) -> usize {
        self.state.lock().unwrap().1.iter().filter(|&&found| found == health).count()
    }

    fn answer(&self, mut stream: &TcpStream) -> std::io::Result<()> {
        let lines = BufReader::new(stream).lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let path = head.first().and_then(|line| {
            let id = line.strip_circumfix("GET /buildid/", "/debuginfo HTTP/1.1")?;
            self.files.get(id)
        });
        let (status, file, sent) = path.map_or((404, Vec::new(), 0), |path| {
            let (file, (health, log)) = (fs::read(path).unwrap(), &mut *self.state.lock().unwrap());
            let length = file.len();
            match *log.push_mut(*health) {
                Health::Up => (200, file, length),
                Health::Unavailable => (503, Vec::new(), 0),
                Health::BreaksOff => (200, file, length / 2),
            }
        });
        let length = file.len();
        write!(
            stream,
            "HTTP/1.1 {status} -\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n"
        )?;
        stream.write_all(&file[..sent])
    }
}
