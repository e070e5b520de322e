//! A Hub on loopback that serves one model.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

pub const ID: &str = "acme/tiny";
pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
pub const CONFIG: &[u8] = b"{}\n";
/// From `git hash-object`.
pub const CONFIG_ETAG: &str = "0967ef424bce6791893e9a57bb952f80fd536e93";
pub const WEIGHTS: &str = "sub dir/weights.bin";
/// From `sha256sum`.
pub const WEIGHTS_ETAG: &str = "3eec6f2df36b88a1a97c03224253e9d0c59f2696ff7b145203a5d43c736bc7e0";

pub fn weights() -> Vec<u8> {
    (0..600_000).map(|index| (index % 251) as u8).collect()
}

#[derive(Clone)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub headers: HashMap<String, String>,
}

impl Request {
    pub fn gets_weights(&self) -> bool {
        self.method == "GET" && self.path.ends_with("weights.bin")
    }
}

pub struct Reply {
    pub status: u16,
    pub headers: HashMap<&'static str, String>,
    pub body: Vec<u8>,
}

impl Reply {
    pub fn new(status: u16) -> Self {
        Self { status, headers: HashMap::new(), body: Vec::new() }.with("content-length", 0)
    }

    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.insert(name, value.to_string());
        self
    }

    /// Hangs up after this many of the promised bytes.
    pub fn cut(mut self, length: usize) -> Self {
        self.body.truncate(length);
        self
    }
}

/// Answers as a plain mirror does: no redirects, no error codes, and metadata only on HEAD.
pub fn mirror(request: &Request) -> Reply {
    let (body, etag) = match &request.path {
        path if !path.contains(ID) => return Reply::new(403),
        path if path.ends_with("/config.json") => (CONFIG.to_vec(), CONFIG_ETAG),
        path if path.ends_with("/sub%20dir/weights.bin") => (weights(), WEIGHTS_ETAG),
        _ => return Reply::new(404),
    };
    let size = body.len();
    let whole = Reply::new(200).with("content-length", size);
    if request.method == "HEAD" {
        return whole.with("etag", format!("\"{etag}\"")).with("x-repo-commit", COMMIT);
    }
    let Some(range) = request.headers.get("range") else { return Reply { body, ..whole } };
    let from: usize = range.trim_start_matches("bytes=").trim_end_matches('-').parse().unwrap();
    Reply { body: body[from..].to_vec(), ..Reply::new(206) }
        .with("content-length", size - from)
        .with("content-range", format!("bytes {from}-{}/{size}", size - 1))
}

/// Hangs up without a word.
pub fn dead(_: &Request) -> Reply {
    Reply::new(0)
}

pub struct Server {
    pub url: String,
    log: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    pub fn start(answer: impl Fn(&Request) -> Reply + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { url: format!("http://{}", listener.local_addr().unwrap()), log: Arc::default() };
        let log = Arc::clone(&server.log);
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let Some(request) = read_request(&stream) else { continue };
                log.lock().unwrap().push(request.clone());
                let Reply { status: status @ 100.., headers, body } = answer(&request) else { continue };
                let headers: String =
                    headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
                let head = format!("HTTP/1.1 {status} X\r\nconnection: close\r\n{headers}\r\n");
                let _ = stream.write_all(&[head.into_bytes(), body].concat());
            }
        });
        server
    }

    /// The requests since the last call.
    pub fn requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.log.lock().unwrap())
    }
}

fn read_request(stream: &TcpStream) -> Option<Request> {
    let mut lines = BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let first = lines.next()?;
    let mut words = first.split(' ').map(String::from);
    let field = |line: String| line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.into()));
    Some(Request { method: words.next()?, path: words.next()?, headers: lines.filter_map(field).collect() })
}
