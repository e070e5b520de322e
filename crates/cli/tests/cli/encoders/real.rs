//! Real encoders on `sim` against sentence-transformers. `--nocapture` shows the measured figures.

use std::path::Path;

use crate::real_model::python;
use crate::sandbox::{ANEKIT, Sandbox, report};

const EMBEDDER: &str = "sentence-transformers/all-MiniLM-L6-v2";
const RERANKER: &str = "cross-encoder/ms-marco-MiniLM-L6-v2";

#[test]
#[ignore = "downloads two models, and needs ANEKIT_PYTHON"]
fn minilm_embeds_and_ranks_as_the_reference_does() {
    let (sandbox, mut command) = (Sandbox::new(), python());
    command.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tools/fixtures/encoders_real.py"));
    command.args([ANEKIT, EMBEDDER, RERANKER]).env("ANEKIT_CACHE", sandbox.path("cache"));
    let figures = report(&command.output().unwrap());
    println!("{figures}");
    for key in ["lowest_cosine", "lowest_cosine_with_padding"] {
        assert!(figures[EMBEDDER][key].as_f64().unwrap() >= 0.9999, "{key}");
    }
    assert!(figures[EMBEDDER]["truncated"].as_u64().unwrap() > 0);
    assert_eq!(figures[RERANKER]["swapped_pairs"], 0);
    assert_eq!(figures[RERANKER]["tied_gaps"].as_array().unwrap().len(), 0);
    assert!(figures[RERANKER]["largest_error"].as_f64().unwrap() < 0.05);
}
