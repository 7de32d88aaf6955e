//! The build script of each image: links it as a static PIE with no C library.

fn main() {
    for argument in ["-nostartfiles", "-nostdlib", "-static-pie", "-Wl,--no-dynamic-linker"] {
        println!("cargo::rustc-link-arg-bins={argument}");
    }
}
