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

/// How many bytes the request writes through its argument, and whether it may block.
pub fn effects(request: u32) -> Option<(u32, bool)> {
    let bytes = match request {
        TCSETSW | TCSETSF | TCSETSW2 | TCSETSF2 | TCSETAW | TCSETAF | TCSBRK | TCSBRKP
        | TIOCMIWAIT => {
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
        TIOCSSERIAL
        | TIOCSSOFTCAR
        | TIOCSLCKTRMIOS
        | SIOCSIFNAME
        | SIOCSIFBRDADDR
        | SIOCSIFDSTADDR
        | SIOCSIFTXQLEN
        | TUNSETOFFLOAD
        | TUNSETVNETHDRSZ
        | TUNSETOWNER
        | TUNSETGROUP
        | PIDFD_GET_FIRST_NAMESPACE..=PIDFD_GET_LAST_NAMESPACE => 0,
        KDGKBTYPE | KDGETLED | KDGKBLED => 1,
        BLKROTATIONAL | BLKSECTGET => 2,
        KDGETMODE | KDGKBMODE | TIOCSERGETLSR | BLKALIGNOFF | BLKDISCARDZEROES | TUNGETFEATURES
        | TUNGETVNETHDRSZ => 4,
        VT_GETSTATE => 6,
        VT_GETMODE | BLKRAGET | BLKGETDISKSEQ | NS_GET_MNTNS_ID => 8,
        FS_IOC_GETFSUUID => 17,
        RTC_RD_TIME => 36,
        SIOCGARP => 68,
        TIOCGSERIAL => 72,
        TIOCGICOUNT => 80,
        FS_IOC_GETFSLABEL => 256,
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
        _ if request & !SIZE_BITS == PIDFD_GET_INFO => (request & SIZE_BITS) >> 16,
        _ => return None,
    };
    Some((bytes, false))
}
