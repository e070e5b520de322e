//! A server on loopback, and a client plain enough to misbehave.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::sandbox::Sandbox;

/// Only so that a broken server fails a test and does not hang it.
const GIVE_UP: Duration = Duration::from_secs(120);

pub struct Server {
    child: Child,
    pub address: String,
    log: Mutex<Receiver<String>>,
}

impl Server {
    pub fn start(sandbox: &Sandbox, arguments: &str) -> Self {
        Self::of(Self::command(sandbox, arguments))
    }

    pub fn command(sandbox: &Sandbox, arguments: &str) -> Command {
        sandbox.command(&format!("serve {arguments} --device sim --threads 1 --port 0 --json"))
    }

    pub fn of(mut command: Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (stderr, (sender, log)) = (BufReader::new(child.stderr.take().unwrap()), mpsc::channel());
        thread::spawn(move || stderr.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
        let mut line = String::new();
        BufReader::new(child.stdout.take().unwrap()).read_line(&mut line).unwrap();
        let ready: Value = serde_json::from_str(&line).unwrap();
        let address = ready["address"].as_str().expect(&line).to_owned();
        let server = Self { child, address, log: log.into() };
        server.logged(&format!("listening on http://{}/v1", server.address));
        server
    }

    /// Skips to the next line that holds `text`.
    #[track_caller]
    pub fn logged(&self, text: &str) -> String {
        let log = self.log.lock().unwrap();
        let found = std::iter::from_fn(|| log.recv_timeout(GIVE_UP).ok()).find(|line| line.contains(text));
        found.unwrap_or_else(|| panic!("the log has no {text:?}"))
    }

    pub fn send_raw(&self, bytes: &[u8]) -> TcpStream {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(GIVE_UP)).unwrap();
        stream.write_all(bytes).unwrap();
        stream
    }

    /// `request` is a method and a path.
    pub fn send(&self, request: &str, headers: &[&str], body: &[u8]) -> TcpStream {
        let mut head =
            format!("{request} HTTP/1.1\r\nConnection: close\r\nContent-Length: {}\r\n", body.len());
        if !headers.iter().any(|header| header.starts_with("Host:")) {
            head += &format!("Host: {}\r\n", self.address);
        }
        head.extend(headers.iter().flat_map(|header| [header, "\r\n"]));
        self.send_raw(&[head.as_bytes(), b"\r\n", body].concat())
    }

    pub fn begin(&self, route: &str, body: &Value) -> TcpStream {
        self.send(&format!("POST /v1/{route}"), &[], body.to_string().as_bytes())
    }

    pub fn post(&self, route: &str, body: &Value) -> Reply {
        Reply::read(self.begin(route, body))
    }

    pub fn get(&self, path: &str, headers: &[&str]) -> Reply {
        Reply::read(self.send(&format!("GET {path}"), headers, b""))
    }

    /// Waits until this many requests wait or run.
    #[track_caller]
    pub fn reaches(&self, requests: usize) {
        let start = Instant::now();
        while self.get("/health", &[]).json()["requests"] != requests {
            assert!(start.elapsed() < GIVE_UP, "there are never {requests} requests");
            thread::sleep(Duration::from_millis(5));
        }
    }

    pub fn signal(&self, name: &str) {
        let status = Command::new("sh").args(["-c", &format!("kill -{name} {}", self.child.id())]).status();
        assert!(status.unwrap().success());
    }

    /// Its status, and the lines of its log that nobody has read.
    pub fn exit(mut self) -> (ExitStatus, Vec<String>) {
        (self.child.wait().unwrap(), self.log.lock().unwrap().iter().collect())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    /// In lower case.
    pub head: String,
    pub body: String,
}

impl Reply {
    pub fn read(mut stream: TcpStream) -> Self {
        let mut text = String::new();
        stream.read_to_string(&mut text).unwrap();
        let (head, body) = text.split_once("\r\n\r\n").expect(&text);
        let head = head.to_lowercase();
        // No body holds a carriage return, so every second line is a chunk.
        let is_chunked = head.contains("transfer-encoding: chunked");
        let body = if is_chunked { body.split("\r\n").skip(1).step_by(2).collect() } else { body.into() };
        Self { status: head[9..12].parse().unwrap(), head, body }
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        assert!(self.status == 200 && self.head.contains("content-type: application/json"), "{self:?}");
        serde_json::from_str(&self.body).unwrap()
    }

    /// The chunks of a stream that was completed.
    #[track_caller]
    pub fn chunks(&self) -> Vec<Value> {
        assert!(self.status == 200 && self.head.contains("content-type: text/event-stream"), "{self:?}");
        let events = self.body.strip_suffix("data: [DONE]\n\n").expect(&self.body).split_terminator("\n\n");
        events.map(|event| serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap()).collect()
    }

    /// The error is in OpenAI's shape, and its message holds `words`.
    #[track_caller]
    pub fn error(&self, status: u16, words: &str) -> Value {
        assert!(self.status == status && self.head.contains("content-type: application/json"), "{self:?}");
        let error = serde_json::from_str::<Value>(&self.body).unwrap()["error"].take();
        assert!(error.as_object().unwrap().keys().eq(["message", "type", "param", "code"]), "{error}");
        assert!(error["message"].as_str().unwrap().contains(words), "{words:?} is not in {error}");
        error
    }
}
