//! Builds the freestanding images with a Cargo of their own, since they need another profile and
//! other features than the program that embeds them.

use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const IMAGES: [&str; 2] = ["pinball-recorder-inside", "pinball-replayer-inside"];
const TARGET: &str = "x86_64-unknown-linux-gnu";
const SOURCES: [&str; 12] = [
    "Cargo.toml",
    "engine",
    "format/src/checkpoint.rs",
    "format/src/digest.rs",
    "format/src/event.rs",
    "format/src/wire",
    "guest",
    "images/runtime",
    "recorder/inside",
    "recorder/link",
    "replayer/inside",
    "replayer/protocol",
];

fn variable(name: &str) -> PathBuf {
    env::var_os(name).unwrap_or_else(|| panic!("Cargo sets {name}")).into()
}

fn main() {
    assert_eq!(variable("TARGET"), Path::new(TARGET), "pinball runs only on x86-64 Linux");
    let (root, out) = (variable("CARGO_MANIFEST_DIR").join(".."), variable("OUT_DIR"));
    for source in SOURCES {
        println!("cargo::rerun-if-changed={}", root.join(source).display());
    }
    // Beside the profiles' folders, so that `check`, `test` and `build --release` share one build.
    let build = out.ancestors().nth(4).unwrap_or(&out).join("images");
    let mut cargo = Command::new(variable("CARGO"));
    cargo.args([
        "build",
        "--locked",
        "--profile",
        "image",
        "--features",
        "image",
        "--target",
        TARGET,
    ]);
    cargo.args(IMAGES.iter().flat_map(|image| ["--package", image]));
    cargo.arg("--manifest-path").arg(root.join("Cargo.toml")).arg("--target-dir").arg(&build);
    // Flags such as `target-cpu=native` would let the image use the guest's vector registers.
    cargo.env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-cpu=x86-64");
    // A loader finds a function by its symbol.
    cargo.env("CARGO_PROFILE_IMAGE_STRIP", "debuginfo");
    cargo.env_remove("RUSTC_WORKSPACE_WRAPPER").env_remove("CARGO_BUILD_BUILD_DIR");
    assert!(cargo.status().expect("Cargo runs").success(), "the images did not build");
    let mut hasher = DefaultHasher::new();
    for image in IMAGES {
        let bytes = fs::read(build.join(TARGET).join("image").join(image)).expect("it was built");
        hasher.write(&bytes);
        fs::write(out.join(image), bytes).expect("Cargo's folder can be written");
    }
    fs::write(out.join("build-id"), hasher.finish().to_le_bytes()).expect("so can this file");
}
