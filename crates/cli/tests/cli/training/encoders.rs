//! Classifiers and embedders.

use std::path::Path;
use std::{env, fs};

use super::{Running, column, steps};
use crate::sandbox::{ANEKIT, Sandbox, read_json, stderr};

fn fixtures() -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures")
}

/// With the fixtures in `f`, and data for each task.
fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    std::os::unix::fs::symlink(fixtures(), sandbox.path("f")).unwrap();
    let rows = |row: &dyn Fn(usize) -> String| String::from_iter((0..60).map(|index| row(index) + "\n"));
    let labelled = rows(&|index| {
        if index < 30 { "the the;yes".into() } else { format!("{};no", "a ".repeat(1 + index % 3)) }
    });
    sandbox.write("labelled.csv", format!("Text;Label\n{labelled}"));
    sandbox.write(
        "pairs.jsonl",
        rows(&|index| format!(r#"{{"query": "a {index}", "positive": "the {index}"}}"#)),
    );
    for (label, shade) in [("dark", 20), ("light", 230)] {
        fs::create_dir_all(sandbox.path("images").join(label)).unwrap();
        for index in 0..3 {
            let image = image::GrayImage::from_pixel(8, 8, image::Luma([shade + index]));
            image.save(sandbox.path(&format!("images/{label}/{index}.png"))).unwrap();
        }
    }
    sandbox
}

#[test]
fn a_classifier_learns_its_labels_and_loads() {
    let sandbox = sandbox();
    let all = steps(
        &sandbox.run("train f/encoders/plain --data labelled.csv -o out --steps 40 --lr 0.003 --device sim"),
    );
    assert_eq!(column(&all, "accuracy"), [1.0]);
    assert_eq!(read_json(&sandbox.path("out/config.json"))["label2id"]["yes"], 1);
    sandbox.write("texts.txt", "the the\na a\n");
    let results = &sandbox.succeeds("classify out --file texts.txt --device cpu")["results"];
    assert!(results[0][0]["label"] == "yes" && results[1][0]["label"] == "no", "{results}");
}

#[test]
fn each_task_resumes_after_a_kill_bit_for_bit() {
    let sandbox = sandbox();
    let tasks = [
        "networks/modernbert --data labelled.csv",
        "encoders/dense --data pairs.jsonl --lora 2",
        "networks/vit --data images",
    ];
    for (index, task) in tasks.iter().enumerate() {
        let line = |flags: &str| {
            format!("train f/{task} --device sim --schedule constant --batch 4 --keep last {flags}")
        };
        let mut running = Running::start(
            sandbox.command(&line(&format!("-o halves{index} --steps 9999 --save-every 2"))),
            3,
        );
        running.child.kill().unwrap();
        running.wait();
        let end = sandbox.saved_step(&format!("halves{index}")) + 3;
        steps(&sandbox.run(&format!("train --resume halves{index} --steps {end} --device sim")));
        steps(&sandbox.run(&line(&format!("-o whole{index} --steps {end}"))));
        sandbox.assert_same_run(&format!("whole{index}"), &format!("halves{index}"));
    }
    sandbox.succeeds("embed whole1 the --device cpu");
    assert!(sandbox.succeeds("classify whole2 images/dark/0.png --device cpu").to_string().contains("light"));
}

#[test]
fn what_an_encoder_cannot_learn_is_refused() {
    let sandbox = sandbox();
    sandbox.write("scores.csv", "text,label\na,0.5\n");
    sandbox.write("one.csv", "text,label\na,x\n");
    sandbox.write("cased.csv", "text,label\na,yes\nb,Yes.\n");
    sandbox.write("plain.txt", "the sea");
    for (line, words) in [
        ("encoders/plain --data scores.csv", "regression"),
        ("encoders/plain --data cased.csv", "differ only in spelling"),
        ("encoders/plain --data one.csv", "every example"),
        ("encoders/plain --data plain.txt", "`text` and `label`"),
        ("encoders/plain --data labelled.csv --validation-data one.csv", "\"x\" is not in the training data"),
        ("encoders/plain --data labelled.csv --validation-data pairs.jsonl", "other fields"),
        ("encoders/plain --data pairs.jsonl --batch 1", "--batch 2"),
        ("networks/vit --data labelled.csv", "not a folder"),
        ("networks/resnet --data images", "batch norms"),
    ] {
        sandbox.fails(&format!("train f/{line} -o out"), 2, &[words]);
    }
}

#[test]
#[ignore = "needs Python"]
fn each_task_follows_pytorch_and_loads_in_transformers() {
    let (sandbox, script) = (
        Sandbox::new(),
        Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tools/fixtures/training_tasks.py"),
    );
    let mut python = sandbox.program(&env::var("ANEKIT_PYTHON").expect("set ANEKIT_PYTHON"));
    let output = python.arg(script).arg(ANEKIT).arg(fixtures()).output().unwrap();
    assert!(output.status.success(), "{}", stderr(&output));
}
