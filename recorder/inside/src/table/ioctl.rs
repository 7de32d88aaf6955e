//! The `ioctl` requests whose effects are known. A request's number is no guide: old ones say
//! nothing of their size, and some newer ones lie.

use linux_raw_sys::general as k;
use linux_raw_sys::ioctl::*;

const SIOCGSTAMPNS: u32 = 0x8907;
const SIOCOUTQNSD: u32 = 0x894b;
/// An `ifreq`.
const INTERFACE: u32 = 40;

/// How many bytes the request writes through its argument, and whether it may block.
pub fn effects(request: u32) -> Option<(u32, bool)> {
    let bytes = match request {
        TCSETSW | TCSETSF | TCSETSW2 | TCSETSF2 | TCSETAW | TCSETAF | TCSBRK | TCSBRKP => {
            return Some((0, true));
        }
        TCSETS | TCSETS2 | TCSETA | TCXONC | TCFLSH | TIOCEXCL | TIOCNXCL | TIOCSCTTY
        | TIOCNOTTY | TIOCSPGRP | TIOCSTI | TIOCSWINSZ | TIOCMBIS | TIOCMBIC | TIOCMSET
        | TIOCCONS | TIOCPKT | TIOCSETD | TIOCSBRK | TIOCCBRK | TIOCSPTLCK | TIOCGPTPEER
        | TIOCSIG | TIOCVHANGUP | FIONBIO | FIOASYNC | FIOCLEX | FIONCLEX | FIOSETOWN
        | SIOCSPGRP | FICLONE | FICLONERANGE | FS_IOC_SETFLAGS | FS_IOC_SETVERSION
        | FS_IOC_FSSETXATTR | BLKFLSBUF | BLKRRPART | SIOCSIFFLAGS | SIOCSIFADDR
        | SIOCSIFNETMASK | SIOCSIFMTU | SIOCSIFHWADDR | SIOCADDRT | SIOCDELRT | TUNSETPERSIST
        | NS_GET_USERNS | NS_GET_PARENT | NS_GET_NSTYPE => 0,
        KDGKBTYPE => 1,
        FIONREAD | TIOCOUTQ | TIOCGPGRP | TIOCGSID | TIOCGPTN | TIOCGETD | TIOCMGET | TIOCGPKT
        | TIOCGPTLCK | TIOCGEXCL | TIOCGDEV | TIOCGSOFTCAR | FIOGETOWN | SIOCGPGRP | SIOCATMARK
        | SIOCOUTQNSD | FIGETBSZ | FIBMAP | FS_IOC_GETFLAGS | FS_IOC_GETVERSION | BLKSSZGET
        | BLKPBSZGET | BLKROGET | BLKIOMIN | BLKIOOPT | RNDGETENTCNT | NS_GET_OWNER_UID => 4,
        TIOCGWINSZ | FIOQSIZE | BLKGETSIZE | BLKGETSIZE64 | BLKBSZGET => 8,
        SIOCGSTAMP | SIOCGSTAMPNS => 16,
        TCGETA => size_of::<k::termio>() as u32,
        TCGETS | TIOCGLCKTRMIOS => size_of::<k::termios>() as u32,
        TCGETS2 => size_of::<k::termios2>() as u32,
        FS_IOC_FSGETXATTR => size_of::<k::fsxattr>() as u32,
        SIOCGIFNAME | SIOCGIFFLAGS | SIOCGIFADDR | SIOCGIFDSTADDR | SIOCGIFBRDADDR
        | SIOCGIFNETMASK | SIOCGIFMETRIC | SIOCGIFMTU | SIOCGIFHWADDR | SIOCGIFINDEX
        | SIOCGIFTXQLEN | SIOCGIFMAP | TUNSETIFF | TUNGETIFF => INTERFACE,
        _ => return None,
    };
    Some((bytes, false))
}
