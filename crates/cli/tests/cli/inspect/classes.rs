//! The class lister, on the files that tools/fixtures/objc builds.

use std::collections::BTreeSet;
use std::fs;

use anekit_inspect::objc::{self, Method};
use serde_json::{Value, json};

use super::{columns, differences, inspect, rows, text};
use crate::sandbox::{Sandbox, fixture};

/// `OWNER KIND SELECTOR ENCODING` for each method, and `CLASS : SUPERCLASS` for each class that has one.
fn listed_by_llvm() -> BTreeSet<String> {
    let (listing, mut found) = (fs::read_to_string(fixture("objc/classic.txt")).unwrap(), BTreeSet::new());
    let (mut owner, mut kind, mut selector, mut superclass) = ("", "", "", None);
    for line in listing.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["name", _, name] if line.starts_with('\t') => selector = name,
            ["name", _, name] if line.starts_with(&" ".repeat(21)) => {
                owner = name;
                found.extend(
                    superclass
                        .filter(|_| kind == "instance")
                        .map(|superclass| format!("{name} : {superclass}")),
                );
            }
            // A category's own class is listed in full between its name and its methods.
            ["name", _, name] if line.starts_with(&format!("{:14}n", "")) => {
                found.extend([format!("({name})")])
            }
            ["superclass", _, symbol] => superclass = symbol.strip_prefix("_OBJC_CLASS_$_"),
            ["flags", _, ref flags @ ..] => {
                kind = if flags.contains(&"RO_META") { "class" } else { "instance" }
            }
            ["instanceMethods", _] => (owner, kind) = ("category", "instance"),
            ["classMethods", _] => (owner, kind) = ("category", "class"),
            ["types", _, encoding] => found.extend([format!("{owner} {kind} {selector} {encoding}")]),
            _ => {}
        }
    }
    found
}

fn listed_by_anekit(report: &Value) -> BTreeSet<String> {
    let (mut found, word) = (BTreeSet::new(), |row: &Value, key| row[key].as_str().unwrap().to_owned());
    for row in rows(&report["classes"]).iter().chain(rows(&report["categories"])) {
        let (name, is_category) = (word(row, "name"), row.get("class").is_some());
        found.extend(row["superclass"].as_str().map(|superclass| format!("{name} : {superclass}")));
        found.extend(is_category.then(|| format!("({name})")));
        let owner = if is_category { "category" } else { &name };
        let method =
            |own| format!("{owner} {}", ["kind", "selector", "encoding"].map(|key| word(own, key)).join(" "));
        found.extend(rows(&row["methods"]).iter().map(method));
    }
    found
}

#[test]
fn every_layout_gives_the_list_that_llvm_objdump_gives() {
    let classic = inspect(&fixture("objc/classic.dylib"));
    assert_eq!(listed_by_anekit(&classic), listed_by_llvm());
    assert_eq!(listed_by_llvm().len(), 11 + 3 + 2);
    assert_eq!(
        columns(&classic["categories"], &["class", "name"]),
        json!([["NSObject", "Engine"], ["Client", "Power"]])
    );
    assert_eq!(
        [&classic["format"], &classic["layout"], &classic["ports"], &classic["notes"]],
        [&json!("macho"), &json!("classic"), &json!([]), &json!([])]
    );

    let [chained, object, fat] =
        ["chained.dylib", "arm64.o", "fat.dylib"].map(|name| inspect(&fixture("objc").join(name)));
    for (other, architecture, layout) in [
        (&chained, "arm64", "chained"),
        (&object, "arm64", "object"),
        (&fat, "arm64", "classic"),
        (&fat["other_architectures"][0], "x86_64", "chained"),
    ] {
        assert_eq!([&other["architecture"], &other["layout"]], [architecture, layout]);
        assert_eq!([&other["classes"], &other["categories"]], [&classic["classes"], &classic["categories"]]);
    }
}

#[test]
fn signatures_read_as_the_source_declares_them() {
    let shown = text(&fixture("objc/chained.dylib"));
    for line in [
        "VirtualClient : Client",
        "NSObject (Engine)",
        "+ (id)sharedConnection",
        "- (BOOL)loadModel:(id) qos:(unsigned int) error:(id *)",
        "- (oneway void)evaluate:(struct __IOSurface *) then:(block)",
        "- (struct Range)rangeOf:(struct {unsigned long long; unsigned long long}) word:(union Word)",
        "- (const char *)nameOf:(SEL) rows:(float[4][2] *) compare:(function *)",
        "- (void)add:(short) :(unsigned char) into:(out char **)",
    ] {
        assert!(shown.contains(line), "{line} is not in\n{shown}");
    }
    let decoded = |encoding: &str| {
        Method { selector: "set:".into(), is_class_method: false, encoding: encoding.into() }.signature()
    };
    assert_eq!(decoded(r#"@"NSURL"24@0:8@"<Sink>"16"#).unwrap(), "- (NSURL *)set:(id<Sink>)");
    assert_eq!(decoded("v@:@?<v@?B>").unwrap(), "- (void)set:(block)");
    for wrong in ["", "v16@0:8", "v@:ii", "v@:{Open=i", "v@:\u{e9}", &format!("v@:{}i", "^".repeat(100_000))]
    {
        assert_eq!(decoded(wrong), None);
    }
}

#[test]
fn a_changed_method_is_named_in_the_difference() {
    let (sandbox, classic) = (Sandbox::new(), fixture("objc/classic.dylib"));
    assert_eq!(differences(&classic, &fixture("objc/chained.dylib")), ["layout: classic -> chained"]);
    let mut bytes = fs::read(&classic).unwrap();
    let at = bytes.windows(7).position(|own| own == b"q16@0:8").unwrap();
    bytes[at] = b'i';
    sandbox.write("changed", bytes);
    let expected = "classes[VirtualClient].methods[instance queueDepth].encoding: q16@0:8 -> i16@0:8";
    assert_eq!(differences(&classic, &sandbox.path("changed"))[0], expected);
}

/// Few bytes that stand for many: a list of classes that all share one list of methods with long names.
#[test]
fn shared_lists_cannot_blow_up_the_output() {
    let image = |classes: usize| {
        let (list, class, data, methods, name) = (0x100u64, 0x8000, 0x8040, 0x8100, 0x1_0000);
        let mut bytes = vec![0; 0x2_0000];
        let mut put = |at: u64, words: &[u64]| {
            let words: Vec<_> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
            bytes[at as usize..][..words.len()].copy_from_slice(&words);
        };
        let section = [*b"__objc_c", *b"lasslist"].map(u64::from_le_bytes);
        put(0, &[0x0100_000c_feed_facf, 6 << 32, 152 << 32 | 1]);
        put(32, &[152 << 32 | 0x19, 0, 0, 0, 0x2_0000, 0, 0x2_0000, 0, 1]);
        put(104, &[section[0], section[1], 0, 0, list, 8 * classes as u64, list]);
        put(list, &vec![class; classes]);
        put(class, &[class, 0, 0, 0, data]);
        put(data, &[0, 0, 0, name, methods]);
        put(methods, &[&[100 << 32 | 24][..], &[name; 300]].concat());
        put(name, &[u64::from_le_bytes(*b"longname"); 100]);
        bytes
    };
    assert_eq!(objc::read(&image(1)).unwrap()[0].classes[0].methods.len(), 200);
    assert!(objc::read(&image(4000)).unwrap_err().cause().contains("far more data than the file holds"));
}

#[cfg(not(any(target_os = "macos", feature = "stand-in")))]
#[test]
fn live_classes_need_a_mac() {
    Sandbox::new().fails("inspect --classes", 2, &["Mac", "Mach-O file"]);
}

#[cfg(feature = "stand-in")]
#[test]
fn live_classes_of_the_stand_in_are_listed_with_their_signatures() {
    let listed = Sandbox::new().succeeds("inspect --classes");
    let client = rows(&listed["classes"]).iter().find(|class| class["name"] == "_ANEClient").unwrap();
    assert_eq!(client["superclass"], "NSObject");
    assert!(
        rows(&client["methods"]).iter().any(|own| own["signature"] == "+ (id)sharedConnection"),
        "{client}"
    );
    assert!(rows(&client["methods"]).iter().all(|own| own["signature"].is_string()), "{client}");
}
