//! The recorder's image: runs a guest on the real kernel, and logs what it cannot repeat.
#![no_std]
#![no_main]

extern crate alloc;

mod calls;
mod descriptors;
mod exec;
mod exit;
mod frame;
mod instructions;
mod kernel;
mod limits;
mod loader;
mod log;
mod mailbox;
mod procfs;
mod program;
mod raw_memory;
mod recorder;
mod robust;
mod schedule;
mod search;
mod sharing;
mod signals;
mod space;
mod spawn;
mod startup;
mod table;
mod task;
mod turn;
mod visit;
mod window;

use alloc::format;
use core::sync::atomic::Ordering::Relaxed;

use pinball_engine::sys;
use pinball_link::Message;
use pinball_runtime::start::Start;

#[unsafe(no_mangle)]
fn image_main(start: Start) -> ! {
    startup::begin(start)
}

#[panic_handler]
fn on_panic(info: &core::panic::PanicInfo) -> ! {
    let _ = log::send(log::SOCKET.load(Relaxed), &Message::Failed(&format!("{info}")), None);
    sys::exit(125)
}
