//! The `ioctl` requests whose effects are known. A request's number is no guide: old ones say
//! nothing of their size, and some newer ones lie.

use linux_raw_sys::general as k;
use linux_raw_sys::ioctl::*;

const SIOCGSTAMPNS: u32 = 0x8907;
const SIOCOUTQNSD: u32 = 0x894b;
const NS_GET_MNTNS_ID: u32 = 0x8008_b705;
const FS_IOC_GETFSUUID: u32 = 0x8011_1500;
/// Each opens one of a process's namespaces.
const PIDFD_GET_FIRST_NAMESPACE: u32 = 0xff01;
const PIDFD_GET_LAST_NAMESPACE: u32 = 0xff0a;
/// Without its size, which grows with each kernel and is a true bound.
const PIDFD_GET_INFO: u32 = 0xc000_ff0b;
const SIZE_BITS: u32 = 0x3fff_0000;
/// An `ifreq`.
const INTERFACE: u32 = 40;

/// How many bytes the request may write through its argument, and whether it may block.
#[rustfmt::skip]
pub fn effects(request: u32) -> Option<(u32, bool)> {
    let bytes = match request {
        // Terminals. These wait until the output has been sent, or a line changes.
        TCSETSW | TCSETSF | TCSETSW2 | TCSETSF2 | TCSETAW | TCSETAF | TCSBRK | TCSBRKP | TIOCSBRK
        | TIOCSETD | TIOCMIWAIT => return Some((0, true)),
        TCSETS | TCSETS2 | TCSETA | TCXONC | TCFLSH | TIOCEXCL | TIOCNXCL | TIOCSCTTY | TIOCNOTTY
        | TIOCSPGRP | TIOCSTI | TIOCSWINSZ | TIOCMBIS | TIOCMBIC | TIOCMSET | TIOCCONS | TIOCPKT
        | TIOCCBRK | TIOCSPTLCK | TIOCGPTPEER | TIOCSIG | TIOCVHANGUP | TIOCSSERIAL | TIOCSSOFTCAR
        | TIOCSLCKTRMIOS => 0,
        KDGKBTYPE | KDGETLED | KDGKBLED => 1,
        TIOCOUTQ | TIOCGPGRP | TIOCGSID | TIOCGPTN | TIOCGETD | TIOCMGET | TIOCGPKT | TIOCGPTLCK
        | TIOCGEXCL | TIOCGDEV | TIOCGSOFTCAR | TIOCSERGETLSR | KDGETMODE | KDGKBMODE => 4,
        VT_GETSTATE => 6,
        TIOCGWINSZ | VT_GETMODE => 8,
        TIOCGSERIAL => 72,
        TIOCGICOUNT => 80,
        TCGETA => size_of::<k::termio>() as u32,
        TCGETS | TIOCGLCKTRMIOS => size_of::<k::termios>() as u32,
        TCGETS2 => size_of::<k::termios2>() as u32,

        // Files. Only FUSE writes all of the `long` that FS_IOC_GETVERSION declares.
        FIONBIO | FIOASYNC | FIOCLEX | FIONCLEX | FICLONE | FICLONERANGE | FS_IOC_SETFLAGS
        | FS_IOC_SETVERSION | FS_IOC_FSSETXATTR => 0,
        FIONREAD | FIGETBSZ | FIBMAP | FS_IOC_GETFLAGS => 4,
        FIOQSIZE | FS_IOC_GETVERSION => 8,
        FS_IOC_GETFSUUID => 17,
        FS_IOC_GETFSLABEL => 256,
        FS_IOC_FSGETXATTR => size_of::<k::fsxattr>() as u32,

        // Devices. A disk answers BLKSECTGET with a `short`, and the SCSI driver with an `int`.
        BLKFLSBUF | BLKRRPART => 0,
        BLKROTATIONAL => 2,
        BLKSECTGET | BLKALIGNOFF | BLKDISCARDZEROES | BLKSSZGET | BLKPBSZGET | BLKBSZGET | BLKROGET
        | BLKIOMIN | BLKIOOPT | RNDGETENTCNT => 4,
        BLKRAGET | BLKGETDISKSEQ | BLKGETSIZE | BLKGETSIZE64 => 8,
        RTC_RD_TIME => 36,

        // Sockets and network interfaces.
        FIOSETOWN | SIOCSPGRP | SIOCSIFFLAGS | SIOCSIFADDR | SIOCSIFNETMASK | SIOCSIFMTU
        | SIOCSIFHWADDR | SIOCSIFNAME | SIOCSIFBRDADDR | SIOCSIFDSTADDR | SIOCSIFTXQLEN | SIOCADDRT
        | SIOCDELRT | SIOCSARP | SIOCDARP | TUNSETPERSIST | TUNSETOFFLOAD | TUNSETVNETHDRSZ
        | TUNSETOWNER | TUNSETGROUP => 0,
        FIOGETOWN | SIOCGPGRP | SIOCATMARK | SIOCOUTQNSD | TUNGETFEATURES | TUNGETVNETHDRSZ => 4,
        SIOCGSTAMP | SIOCGSTAMPNS => 16,
        SIOCGIFNAME | SIOCGIFFLAGS | SIOCGIFADDR | SIOCGIFDSTADDR | SIOCGIFBRDADDR | SIOCGIFNETMASK
        | SIOCGIFMETRIC | SIOCGIFMTU | SIOCGIFHWADDR | SIOCGIFINDEX | SIOCGIFTXQLEN | SIOCGIFMAP
        | TUNSETIFF | TUNGETIFF => INTERFACE,
        SIOCGARP => 68,

        // Namespaces and processes.
        NS_GET_USERNS | NS_GET_PARENT | NS_GET_NSTYPE
        | PIDFD_GET_FIRST_NAMESPACE..=PIDFD_GET_LAST_NAMESPACE => 0,
        NS_GET_OWNER_UID => 4,
        NS_GET_MNTNS_ID => 8,
        _ if request & !SIZE_BITS == PIDFD_GET_INFO => (request & SIZE_BITS) >> 16,
        _ => return None,
    };
    Some((bytes, false))
}
