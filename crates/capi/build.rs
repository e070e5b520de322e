//! Gives the shared library the name that it is installed under.

fn main() {
    let arguments = match std::env::var("CARGO_CFG_TARGET_OS").as_deref() {
        Ok("macos") => ["-install_name", "@rpath/libanekit.dylib"].as_slice(),
        // Its threads may outlive a `dlclose`. macOS never unloads a library with thread-local data.
        _ => &["-Wl,-soname,libanekit.so", "-Wl,-z,nodelete"],
    };
    for argument in arguments {
        println!("cargo::rustc-cdylib-link-arg={argument}");
    }
    println!("cargo::rerun-if-changed=build.rs");
}
