//! Generates Rust from the FlatBuffer schemas.

use std::{env, fs, path::Path};

fn main() {
    println!("cargo::rerun-if-changed=schemas");
    let schemas = ["schemas/scan.fbs", "schemas/rows.fbs"];
    let declarations =
        planus_translation::translate_files(&schemas).expect("the schemas are valid");
    let code = planus_codegen::generate_rust(&declarations, false).expect("code is generated");
    let folder = env::var("OUT_DIR").expect("cargo sets OUT_DIR");
    fs::write(Path::new(&folder).join("schemas.rs"), code).expect("OUT_DIR is writable");
}
