//! Sets how the command is linked.

#[path = "../build/linker.rs"]
mod linker;

fn main() {
    // Else any change to the command's sources would run this again.
    println!("cargo::rerun-if-changed=build.rs");
    linker::choose();
}
