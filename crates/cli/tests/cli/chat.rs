//! `anekit chat`, piped and on a pseudo-terminal. After token n the model gives n + 1, and 7 ends a reply.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Output};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use serde_json::{Value, json};

use crate::sandbox::{Sandbox, assert_failure, stderr};

/// Each message is a token for its role, 20 to 22, and its words.
fn chatting() -> Sandbox {
    let sandbox = Sandbox::with("counting");
    let template = "{% for m in messages %}{{ {'system': 'w20', 'user': 'w21', 'assistant': 'w22'}[m.role] }} \
                    {{ m.content }} {% endfor %}";
    sandbox.write("model/chat_template.jinja", template);
    sandbox
}

fn piped(sandbox: &Sandbox, flags: &str, input: impl AsRef<[u8]>) -> Output {
    sandbox.write("input.txt", input);
    let mut command = sandbox.command(&format!("chat model --device cpu {flags}"));
    command.stdin(File::open(sandbox.path("input.txt")).unwrap()).output().unwrap()
}

fn each_turn(output: &Output, key: &str) -> Value {
    assert!(output.status.success(), "{}", stderr(output));
    let turns = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    turns.map(|turn| turn.unwrap()[key].clone()).collect()
}

#[test]
fn each_line_is_a_turn_of_one_conversation() {
    let output = piped(&chatting(), "--json --system w30", "w4\n\n/help\nw5\n/clear\nw3\n/exit\nw4\n");
    let prompts = json!([[20, 30, 21, 4], [20, 30, 21, 4, 22, 5, 6, 21, 5], [20, 30, 21, 3]]);
    assert_eq!(each_turn(&output, "prompt_tokens"), prompts);
    assert!(stderr(&output).contains("/exit"));
}

#[test]
fn input_in_any_encoding_gets_a_line_for_each_reply() {
    let sandbox = chatting();
    let utf16 = "\u{feff}w4\r\nw6\r\nw5".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for input in [b"w4\nw6\nw5\n".to_vec(), "\u{feff}w4\r\nw6\r\nw5".into(), utf16] {
        assert_eq!(piped(&sandbox, "--seed 1", input).stdout, b" w5 w6\n\n w6\n");
    }
    assert_failure(&piped(&sandbox, "--json", b"w4 \xe9\n"), 2, &["standard input", "UTF-8"]);
}

#[test]
fn the_cache_is_kept_until_old_turns_must_go() {
    let (sandbox, line) = (chatting(), "w30 ".repeat(65) + "w4\n");
    let output = piped(&sandbox, "--json --system w31 --max-tokens 8", line.repeat(4));
    assert_eq!(each_turn(&output, "cached_tokens"), json!([0, 0, 128, 0]));
    let prompts = each_turn(&output, "prompt_tokens");
    assert_eq!(prompts[3], prompts[0]);
    assert!(stderr(&output).contains("oldest 3 turns"), "{}", stderr(&output));
    assert_failure(&piped(&sandbox, "--json --context 32", line), 2, &["67", "32"]);
}

#[test]
fn a_model_without_a_template_is_refused() {
    let sandbox = chatting();
    std::fs::remove_file(sandbox.path("model/chat_template.jinja")).unwrap();
    assert_failure(&piped(&sandbox, "--json", "w4\n"), 2, &["chat template", "generate"]);
}

struct Screen {
    child: Child,
    keys: File,
    output: Receiver<u8>,
}

impl Screen {
    #[allow(unsafe_code)]
    fn open(sandbox: &Sandbox, line: &str) -> Self {
        let terminal = nix::pty::openpty(None, None).unwrap();
        let mut command = sandbox.command(line);
        let take_terminal = || {
            // SAFETY: it takes no pointer, and makes only system calls, as is required after a fork.
            nix::errno::Errno::result(unsafe { nix::libc::login_tty(0) })?;
            Ok(())
        };
        // SAFETY: the closure neither allocates nor locks.
        unsafe { command.env("TERM", "xterm").stdin(terminal.slave).pre_exec(take_terminal) };
        let (keys, (sender, output)) = (File::from(terminal.master), channel());
        let shown = std::io::BufReader::new(keys.try_clone().unwrap());
        let child = command.spawn().unwrap();
        std::thread::spawn(move || {
            shown.bytes().map_while(Result::ok).try_for_each(|byte| sender.send(byte))
        });
        Self { child, keys, output }
    }

    /// Types, and gives what is shown from then until `awaited`.
    fn press(&mut self, keys: &str, awaited: &str) -> String {
        self.keys.write_all(keys.as_bytes()).unwrap();
        let mut shown = Vec::new();
        while !shown.ends_with(awaited.as_bytes()) {
            let byte = self.output.recv_timeout(Duration::from_secs(60));
            shown.push(byte.unwrap_or_else(|_| panic!("no {awaited:?} in {:?}", str::from_utf8(&shown))));
        }
        String::from_utf8(shown).unwrap()
    }

    /// Types, and gives what is shown until the next message may be typed.
    fn enter(&mut self, keys: &str) -> String {
        const EDITING_BEGINS: &str = "\x1b[?2004h";
        self.press(keys, EDITING_BEGINS) + &self.press("", "> ")
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

#[test]
fn a_terminal_has_history_and_paste_and_is_safe_from_the_model() {
    let sandbox = chatting();
    sandbox.edit_json("model/tokenizer.json", |tokenizer| {
        let vocabulary = tokenizer["model"]["vocab"].as_object_mut().unwrap();
        let id = vocabulary.remove("w1").unwrap();
        vocabulary.insert("\x1b[2J".into(), id);
    });
    let mut screen = Screen::open(&sandbox, "chat model --device cpu --context 64");
    screen.enter("");
    assert!(screen.enter("w4\r").contains(" w5 w6"));
    assert!(screen.enter("\x1b[A\x7f3\r").contains(" w4 w5 w6"));
    assert!(screen.enter("/quit\r").contains("no command /quit"));
    assert!(screen.enter(&("w9 ".repeat(64) + "\r")).contains("error: the prompt has"));
    screen.enter("half a thought\x03");
    let shown = screen.enter("\x1b[200~w4\rw0\x1b[201~\r");
    assert!(shown.contains("\\u{1b}[2J") && !shown.contains("\x1b[2J") && !shown.contains("w6"), "{shown:?}");
    screen.press("\x04", "\n");
    assert!(screen.child.wait().unwrap().success());
}

#[test]
fn ctrl_c_stops_the_reply_and_not_the_program() {
    // This reply would go on for far longer than the test waits.
    let sandbox = chatting();
    sandbox.edit_json("model/config.json", |config| config["max_position_embeddings"] = 1_000_000.into());
    let mut screen = Screen::open(&sandbox, "chat model --device cpu --ignore-eos --max-tokens 999000");
    screen.enter("");
    for _ in 0..2 {
        screen.press("w4\r", " w5 w6");
        assert!(screen.enter("\x03").contains("note: stopped\r\n"));
    }
    screen.press("/exit\r", "\n");
    assert!(screen.child.wait().unwrap().success());
}
