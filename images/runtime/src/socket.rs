//! Messages with a descriptor attached, over a Unix socket.

use linux_raw_sys::net::{MSG_NOSIGNAL, SCM_RIGHTS, SOL_SOCKET};
use pinball_engine::sys::{self, Errno, Sysno};

#[repr(C)]
struct Rights {
    length: u64,
    level: u32,
    kind: u32,
    fd: i32,
}

const RIGHTS_LENGTH: u64 = 20;

/// # Safety
/// For `recvmsg`, `data` must be writable.
unsafe fn transfer(
    call: Sysno,
    socket: i32,
    data: [u64; 2],
    rights: Option<&mut Rights>,
) -> sys::Result {
    let (control, size) =
        rights.map_or((0, 0), |rights| (sys::output(rights), size_of::<Rights>() as u64));
    let flags = if call == Sysno::sendmsg { MSG_NOSIGNAL } else { 0 };
    loop {
        let mut header = [0, 0, sys::input(&data), 1, control, size, 0];
        // SAFETY: the header names only the caller's data and `rights`.
        match unsafe { sys::call(call, [socket as u64, sys::output(&mut header), flags.into()]) } {
            Err(Errno::EINTR) => {}
            result => return result,
        }
    }
}

/// Sends one message, and perhaps a descriptor with it.
pub fn send(socket: i32, bytes: &[u8], fd: Option<i32>) -> sys::Result {
    let mut rights =
        fd.map(|fd| Rights { length: RIGHTS_LENGTH, level: SOL_SOCKET, kind: SCM_RIGHTS, fd });
    // SAFETY: nothing is written.
    unsafe {
        transfer(Sysno::sendmsg, socket, [sys::input(bytes), bytes.len() as u64], rights.as_mut())
    }
}

/// Receives some bytes, and the descriptor that came with them.
pub fn receive(socket: i32, buffer: &mut [u8]) -> sys::Result<(usize, Option<i32>)> {
    let mut rights = Rights { length: 0, level: 0, kind: 0, fd: -1 };
    let data = [sys::output(buffer), buffer.len() as u64];
    // SAFETY: `buffer` is ours to write.
    let got = unsafe { transfer(Sysno::recvmsg, socket, data, Some(&mut rights)) }?;
    Ok((got as usize, (rights.length == RIGHTS_LENGTH).then_some(rights.fd)))
}
