//! Hardware outranks the rules.

use anekit::Options;
use anekit_base::files::read_json;
use serde_json::Value;

use crate::support::{entries, path_from_environment};

#[test]
#[ignore = "needs ANEKIT_CORPUS"]
fn whatever_passed_a_test_on_a_chip_passes_the_check_for_it() {
    let origins = entries(&path_from_environment("ANEKIT_CORPUS").join("attested"));
    let (mut checked, mut failures) = (0, Vec::new());
    for folder in origins.iter().filter(|origin| origin.is_dir()).flat_map(|origin| entries(origin)) {
        let case: Value = read_json(&folder.join("case.json")).unwrap();
        if case["attestation"] != "graph-tested" {
            continue;
        }
        let chip = case["chips"].as_str().unwrap().split([';', '(']).next().unwrap().parse().unwrap();
        for as_is in [true, false] {
            match anekit::check(folder.join("model.mil"), &[chip], &[], &Options::new().as_is(as_is)) {
                Ok(reports) if reports[0].ok() => {}
                Ok(reports) => failures.push(format!("{}: {:?}", folder.display(), reports[0].findings[0])),
                Err(error) => failures.push(format!("{}: {error}", folder.display())),
            }
        }
        checked += 1;
    }
    println!("checked {checked} cases");
    assert!(checked >= 200 && failures.is_empty(), "{failures:#?}");
}
