//! Reports on Objective-C classes, from a Mach-O file or from the running system.

use anekit::{Error, Result};
use anekit_apple::LiveClass;
use anekit_inspect::objc::{self, Category, Class, Image, Layout, Method};

use super::recognise::notes;
use super::report::{Field, Record, record};
use super::text;

pub fn report(bytes: &[u8]) -> Result<Record> {
    let mut images = objc::read(bytes)?;
    // The Neural Engine's own architecture comes first.
    images.sort_by_key(|image| !image.architecture.starts_with("arm64"));
    let mut images = images.iter().map(image);
    let first = images.next().unwrap_or_default();
    Ok(first.and(record! { notes: notes([]), ports: Field::table(2, []), other_architectures: Field::table(1, images) }))
}

pub fn live() -> Result<Record> {
    let found = anekit_apple::live_classes().map_err(|failure| {
        let remedy = "run this on a Mac with Apple silicon, or give `anekit inspect` a Mach-O file";
        Error::unsupported(format!("the Neural Engine's classes cannot be listed: {failure}"), remedy)
    })?;
    let class = |LiveClass { name, superclass, methods }| {
        let methods = methods.into_iter().map(|own| Method {
            selector: own.selector,
            is_class_method: own.is_class_method,
            encoding: own.encoding,
        });
        Class { name, superclass, methods: methods.collect() }
    };
    Ok(record! { classes: classes(&found.into_iter().map(class).collect::<Vec<_>>()) })
}

fn image(image: &Image) -> Record {
    let layout = match image.layout {
        Layout::Classic => "classic",
        Layout::Chained => "chained",
        Layout::Object => "object",
    };
    record! {
        architecture: &*image.architecture,
        layout: layout,
        class_count: image.classes.len(),
        classes: classes(&image.classes),
        categories: categories(&image.categories),
    }
}

fn classes(classes: &[Class]) -> Field {
    let row = |own: &Class| record! { name: &*own.name, superclass: own.superclass.as_deref(), methods: methods(&own.methods) };
    let lines = classes.iter().flat_map(|own| {
        let superclass = own.superclass.as_ref().map(|name| format!(" : {name}")).unwrap_or_default();
        interface(format!("{}{superclass}", own.name), &own.methods)
    });
    Field::table(1, classes.iter().map(row)).shown_as(lines.collect())
}

fn categories(categories: &[Category]) -> Field {
    let row = |own: &Category| record! { class: own.class.as_deref(), name: &*own.name, methods: methods(&own.methods) };
    let lines = categories.iter().flat_map(|own| {
        interface(format!("{} ({})", own.class.as_deref().unwrap_or("?"), own.name), &own.methods)
    });
    Field::table(2, categories.iter().map(row)).shown_as(lines.collect())
}

fn methods(methods: &[Method]) -> Field {
    let row = |own: &Method| {
        record! {
            kind: if own.is_class_method { "class" } else { "instance" },
            selector: &*own.selector,
            encoding: &*own.encoding,
            signature: own.signature(),
        }
    };
    Field::table(2, methods.iter().map(row))
}

fn interface(title: String, methods: &[Method]) -> Vec<String> {
    let line = |own: &Method| {
        let undecoded = || format!("{} {}", if own.is_class_method { '+' } else { '-' }, own.selector);
        vec![String::new(), own.signature().unwrap_or_else(undecoded), own.encoding.clone()]
    };
    [title].into_iter().chain(text::aligned(methods.iter().map(line).collect())).collect()
}
