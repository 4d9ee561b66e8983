//! The services under test: how each is started, and what it is asked.

use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tempfile::TempDir;

use super::load::{Batch, Generator};
use crate::bench::cgroup::{Cgroup, Controller};
use crate::bench::tools::Lab;
use crate::session::Session;

#[derive(Clone, Copy)]
pub(super) enum Service {
    Redis,
    Nginx,
    Jvm,
    Mapper,
}

/// A running service. Fields are dropped in order, so the process ends before its cgroup is removed.
pub(super) struct Instance {
    generator: Generator,
    process: Session,
    cgroup: Cgroup,
    _directory: TempDir,
}

impl Instance {
    /// Starts the service, warms it up, and only then limits it, since a JVM with a fifth of a core
    /// would take minutes to compile its code.
    pub(super) fn start(
        lab: &Lab,
        service: Service,
        cores: Option<f64>,
        name: &str,
    ) -> Result<Self> {
        let directory = tempfile::tempdir_in(&lab.scratch)?;
        let cgroup = Cgroup::create(Controller::Cpu, name)?;
        let (process, port) = service.start(lab, &cgroup, &directory)?;
        let generator = Generator::connect(port, service.connections(), service.batch())?;
        let mut instance = Self { generator, process, cgroup, _directory: directory };
        instance.generator.closed_loop(service.warm_up())?;
        if let Some(cores) = cores {
            instance.cgroup.limit_cpu(cores)?;
        }
        Ok(instance)
    }

    pub(super) fn pid(&self) -> u32 {
        self.process.pid()
    }

    /// How many cores it takes to answer `rate` requests per second.
    pub(super) fn cores_at(&mut self, rate: f64) -> Result<f64> {
        let (begun, before) = (Instant::now(), self.cgroup.cpu_time()?);
        self.generator.open_loop(rate, Duration::from_secs(1))?;
        Ok((self.cgroup.cpu_time()? - before).div_duration_f64(begun.elapsed()))
    }

    pub(super) fn load(&mut self) -> &mut Generator {
        &mut self.generator
    }
}

impl Service {
    /// Returns the process once it listens, and its port.
    fn start(self, lab: &Lab, cgroup: &Cgroup, directory: &TempDir) -> Result<(Session, u16)> {
        let programs = std::path::absolute(lab.target_dir.join("programs"))?;
        let launch = |mut command: Command, greeting| {
            command.current_dir(directory);
            let mut process = Session::start(command)?;
            process.read_until(greeting).map(|line| (process, line))
        };
        // Our own programs choose their port, and print `ready PORT`.
        let launch_own = |command| {
            let (process, line) = launch(command, "ready ")?;
            Ok((process, line.rsplit(' ').next().context("no port")?.parse()?))
        };
        match self {
            Self::Redis => {
                let port = free_port()?;
                let mut command = cgroup.command("redis-server");
                command.args(["--bind", "127.0.0.1", "--port", &port.to_string(), "--save", ""]);
                Ok((launch(command, "Ready to accept connections")?.0, port))
            }
            Self::Nginx => {
                let port = free_port()?;
                fs::write(directory.path().join("nginx.conf"), nginx_configuration(port))?;
                let mut command = cgroup.command(programs.join("nginx/usr/sbin/nginx"));
                command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(directory.path());
                Ok((launch(command, "start worker processes")?.0, port))
            }
            Self::Jvm => {
                let mut command = cgroup.command("java");
                // The heap is fixed and touched, so that its growth does not pass for drift.
                command.args(["-Xms128m", "-Xmx128m", "-XX:+AlwaysPreTouch", "-cp"]);
                command.arg(programs.join("java")).arg("app.Service");
                launch_own(command)
            }
            Self::Mapper => launch_own(cgroup.command(programs.join("mapper"))),
        }
    }

    fn warm_up(self) -> Duration {
        match self {
            Self::Jvm => Duration::from_secs(8),
            Self::Redis | Self::Nginx | Self::Mapper => Duration::from_millis(500),
        }
    }

    /// The JVM service and the mapper serve each connection on a thread of its own.
    fn connections(self) -> usize {
        match self {
            Self::Redis | Self::Nginx => 32,
            Self::Jvm => 200,
            Self::Mapper => 8,
        }
    }

    /// redis and nginx answer a request as cheaply as the generator sends one, so theirs are pipelined.
    fn batch(self) -> Batch {
        match self {
            Self::Redis => Batch::new(&redis_commands(), "+PONG\r\n"),
            Self::Nginx => {
                let get = |path| format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n");
                Batch::new(&[vec![get("/"); 15], vec![get("/last")]].concat(), "goodbye\n")
            }
            Self::Jvm | Self::Mapper => Batch::new(&["work\n".to_owned()], "\n"),
        }
    }
}

fn free_port() -> Result<u16> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port())
}

/// Whatever these commands add, they also replace or remove, so the data stays bounded.
fn redis_commands() -> Vec<String> {
    let round = |size: usize| {
        let value = "v".repeat(size);
        [
            format!("SET string:{size} {value}"),
            format!("GET string:{size}"),
            format!("LPUSH list:{size} {value}"),
            format!("RPOP list:{size}"),
            format!("HSET hash:{size} name {value} visits 1"),
            format!("SADD set:{size} {value}"),
            format!("ZADD ranks:{size} 1 {value}"),
            format!("DEL hash:{size} set:{size} ranks:{size}"),
        ]
    };
    let encode = |command: String| {
        let words = command.split(' ').map(|word| format!("${}\r\n{word}\r\n", word.len()));
        format!("*{}\r\n{}", words.clone().count(), words.collect::<String>())
    };
    [16, 48, 128, 400].into_iter().flat_map(round).chain(["PING".to_owned()]).map(encode).collect()
}

/// Every path that nginx would write to is inside its prefix. `reuseport` spreads the connections
/// over both workers, where otherwise the first to wake might accept them all.
fn nginx_configuration(port: u16) -> String {
    format!(
        r#"daemon off;
        worker_processes 2;
        pid nginx.pid;
        error_log stderr notice;
        events {{}}
        http {{
            access_log off;
            keepalive_requests 1000000000;
            keepalive_timeout 1h;
            client_header_timeout 1h;
            client_body_temp_path body;
            fastcgi_temp_path fastcgi;
            proxy_temp_path proxy;
            scgi_temp_path scgi;
            uwsgi_temp_path uwsgi;
            server {{
                listen 127.0.0.1:{port} reuseport;
                location / {{ return 200 "hello\n"; }}
                location = /last {{ return 200 "goodbye\n"; }}
            }}
        }}"#
    )
}
