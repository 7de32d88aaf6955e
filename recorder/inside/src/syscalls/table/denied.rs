//! Calls that cannot be recorded. Each fails as it does on some real kernel.

use pinball_engine::sys::Sysno::*;
use pinball_engine::sys::{Errno, Sysno};

use crate::syscalls::row::{Row, row};

const fn absent(number: Sysno, why: &'static str) -> Row {
    row(number, 0).deny(Errno::ENOSYS, why)
}

const fn forbidden(number: Sysno, why: &'static str) -> Row {
    row(number, 0).deny(Errno::EPERM, why)
}

const ASYNCHRONOUS: &str = "the kernel would write the program's memory at any moment";
const UNKNOWN_EFFECTS: &str = "what it writes depends on more than its arguments";
const MACHINE: &str = "it would change the CPU or the kernel under the engine";
const KEYS: &str = "the program is shown a CPU without protection keys or shadow stacks";
const GONE: &str = "the kernel does not implement it";
const KERNELS: &str = "only the kernel has a use for it";
const MAPPINGS: &str = "it would change mappings behind the engine's back";

#[rustfmt::skip]
pub const ROWS: &[Row] = &[
    // An attached process gets this one all the same.
    absent(restart_syscall, KERNELS),
    absent(userfaultfd, ASYNCHRONOUS), absent(perf_event_open, ASYNCHRONOUS),
    absent(pkey_alloc, KEYS), absent(pkey_free, KEYS), absent(map_shadow_stack, KEYS),
    absent(remap_file_pages, MAPPINGS), absent(process_madvise, MAPPINGS), absent(mseal, MAPPINGS),
    absent(memfd_secret, "its memory is meant to stay out of any log"),
    absent(modify_ldt, MACHINE), absent(set_thread_area, MACHINE), absent(get_thread_area, MACHINE),
    forbidden(iopl, MACHINE), forbidden(ioperm, MACHINE), forbidden(kexec_load, MACHINE), forbidden(kexec_file_load, MACHINE),
    forbidden(init_module, MACHINE), forbidden(finit_module, MACHINE), forbidden(delete_module, MACHINE),
    absent(bpf, UNKNOWN_EFFECTS),
    absent(quotactl, UNKNOWN_EFFECTS), absent(quotactl_fd, UNKNOWN_EFFECTS),
    absent(setxattrat, UNKNOWN_EFFECTS), absent(getxattrat, UNKNOWN_EFFECTS),
    absent(uretprobe, KERNELS), absent(uprobe, KERNELS),
    absent(uselib, GONE), absent(_sysctl, GONE), absent(create_module, GONE), absent(get_kernel_syms, GONE),
    absent(query_module, GONE), absent(nfsservctl, GONE), absent(getpmsg, GONE), absent(putpmsg, GONE),
    absent(afs_syscall, GONE), absent(tuxcall, GONE), absent(security, GONE), absent(vserver, GONE),
    absent(lookup_dcookie, GONE), absent(epoll_ctl_old, GONE), absent(epoll_wait_old, GONE),
];
