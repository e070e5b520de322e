//! OpenAI's own client.

use super::client::Server;
use super::encoders::all_kinds;
use crate::sandbox::stderr;

#[test]
#[ignore = "needs Python"]
fn the_python_client_works() {
    let sandbox = all_kinds();
    let server = Server::start(&sandbox, "model ./embedder --api-key sesame");
    let mut python = sandbox.program(&std::env::var("ANEKIT_PYTHON").expect("set ANEKIT_PYTHON"));
    python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tools/openai_client.py"));
    let output = python.args([&format!("http://{}/v1", server.address), "sesame"]).output().unwrap();
    assert!(output.status.success(), "{}", stderr(&output));
}
