//! Stands in for Pyroscope's push API, and refuses what its documented default limits would.
//!
//! It reads protobuf by field numbers, and shares no code with the daemon.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Instant;

use prost::encoding::decode_varint;

/// The defaults of `ingestion_burst_size_mb` and `ingestion_rate_mb`.
const BURST_BYTES: f64 = (2 << 20) as f64;
const BYTES_PER_SECOND: f64 = (4 << 20) as f64;

#[derive(Clone, Debug, Default)]
pub struct Push {
    pub headers: BTreeMap<String, String>,
    pub labels: BTreeMap<String, String>,
    /// The sum of each sample type, by its profile type ID.
    pub totals: BTreeMap<String, u64>,
    /// The profile's time, in nanoseconds.
    pub time: u64,
    /// The bytes of the uncompressed profile and its labels, which is what the rate limit counts.
    pub size: usize,
}

#[derive(Default)]
pub struct Pyroscope {
    pub url: String,
    pub is_down: AtomicBool,
    pub turned_away: AtomicBool,
    /// The profiles of this process get 429, as those of a series past the limit on series do.
    pub refused_pid: Mutex<Option<String>>,
    /// How many bytes of the burst were in use, and when.
    used: Mutex<Option<(f64, Instant)>>,
    pub pushes: Mutex<Vec<Result<Push, String>>>,
}

/// Each occurrence of a field: its bytes, or a number's encoding.
fn fields(mut message: &[u8], number: u64) -> Vec<&[u8]> {
    let mut found = Vec::new();
    while !message.is_empty() {
        let (key, start) = (decode_varint(&mut message).unwrap(), message);
        let value = decode_varint(&mut message).unwrap();
        let field = if key & 7 == 2 { message.split_off(..value as usize).unwrap() } else { start };
        found.extend((key >> 3 == number).then_some(field));
    }
    found
}

fn number(message: &[u8], field: u64) -> u64 {
    fields(message, field).first().map_or(0, |bytes| decode_varint(&mut &**bytes).unwrap())
}

fn packed(mut bytes: &[u8]) -> Vec<u64> {
    std::iter::from_fn(|| decode_varint(&mut bytes).ok()).collect()
}

fn check(headers: BTreeMap<String, String>, body: &[u8]) -> Result<Push, String> {
    let series = fields(body, 1)[0];
    let text = |bytes: &[u8]| String::from_utf8(bytes.to_vec()).unwrap();
    let pairs: Vec<_> = fields(series, 1)
        .iter()
        .map(|pair| [1, 2].map(|field| text(fields(pair, field)[0])))
        .collect();
    let labels: BTreeMap<_, _> = pairs.iter().cloned().map(|[name, value]| (name, value)).collect();
    let mut profile = Vec::new();
    flate2::read::GzDecoder::new(fields(fields(series, 2)[0], 1)[0])
        .read_to_end(&mut profile)
        .unwrap();
    let strings: Vec<String> = fields(&profile, 6).into_iter().map(text).collect();
    let samples = fields(&profile, 2);
    let age = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64
        - number(&profile, 9) as i64 / 1_000_000_000;
    let is_numbered =
        |field| fields(&profile, field).iter().zip(1..).all(|(entry, id)| number(entry, 1) == id);
    let is_name = |name: &String| {
        name.len() <= 1024 && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
    };
    let rules = [
        ("content type", headers["content-type"] == "application/proto"),
        ("size", profile.len() <= 4 << 20),
        ("samples", samples.len() <= 16_000),
        (
            "depth",
            samples
                .iter()
                .all(|sample| fields(sample, 1).iter().all(|stack| packed(stack).len() <= 1000)),
        ),
        ("labels", labels.len() == pairs.len() && labels.len() <= 30),
        ("label text", labels.iter().all(|(name, value)| is_name(name) && value.len() <= 2048)),
        ("required labels", labels.contains_key("__name__") && labels.contains_key("service_name")),
        ("time", (-600..3600).contains(&age)),
        ("tables", strings[0].is_empty() && [3, 4, 5].into_iter().all(is_numbered)),
    ];
    if let Some((rule, _)) = rules.iter().find(|(_, holds)| !holds) {
        return Err(format!("over the limit on {rule}"));
    }
    let value_type = |bytes| [1, 2].map(|field| &*strings[number(bytes, field) as usize]).join(":");
    let totals = fields(&profile, 1).into_iter().enumerate().map(|(column, kind)| {
        let id = format!(
            "{}:{}:{}",
            labels["__name__"],
            value_type(kind),
            value_type(fields(&profile, 11)[0])
        );
        (id, samples.iter().map(|sample| packed(fields(sample, 2)[0])[column]).sum())
    });
    let size = profile.len() + pairs.iter().flatten().map(String::len).sum::<usize>();
    Ok(Push { totals: totals.collect(), time: number(&profile, 9), size, headers, labels })
}

impl Pyroscope {
    pub fn start() -> Arc<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Arc::new(Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            ..Self::default()
        });
        let serving = Arc::clone(&server);
        thread::spawn(move || {
            listener.incoming().flatten().for_each(|stream| _ = serving.answer(&stream))
        });
        server
    }

    /// Charges a push to the rate limit, unless it is over a limit.
    fn admits(&self, push: &Push) -> bool {
        let mut used = self.used.lock().unwrap();
        let left_over = used.map_or(0.0, |(bytes, then)| {
            (bytes - then.elapsed().as_secs_f64() * BYTES_PER_SECOND).max(0.0)
        });
        let total = left_over + push.size as f64;
        let is_refused = self.refused_pid.lock().unwrap().as_ref() == Some(&push.labels["pid"]);
        if is_refused || total > BURST_BYTES {
            return false;
        }
        *used = Some((total, Instant::now()));
        true
    }

    fn answer(&self, mut stream: &TcpStream) -> std::io::Result<()> {
        let mut reader = BufReader::new(stream);
        let mut lines =
            (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        assert_eq!(lines.next().unwrap(), "POST /push.v1.PusherService/Push HTTP/1.1");
        let header = |line: String| {
            line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()))
        };
        let headers: BTreeMap<_, _> = lines.filter_map(header).collect();
        let mut body = vec![0; headers["content-length"].parse().unwrap()];
        reader.read_exact(&mut body)?;
        let push = check(headers, &body);
        let status = if self.is_down.load(SeqCst) {
            self.turned_away.store(true, SeqCst);
            503
        } else if push.as_ref().is_ok_and(|push| !self.admits(push)) {
            429
        } else if self.pushes.lock().unwrap().push_mut(push).is_ok() {
            200
        } else {
            400
        };
        write!(stream, "HTTP/1.1 {status} -\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
    }
}
