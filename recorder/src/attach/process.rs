//! What `/proc` says of a process, apart from its memory.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use nix::unistd::{Pid, getegid, geteuid};

use super::obstacle::Obstacle;

/// A socket pair, three of ours with their copies, a ring and a file.
const DESCRIPTORS_NEEDED: u64 = 8;
const KCMP_VM: u32 = 1;

#[derive(Clone, Copy)]
pub struct Process(pub Pid);

/// A `status` file.
pub struct Status(String);

impl Status {
    pub fn text(&self, key: &str) -> &str {
        let mut values =
            self.0.lines().filter_map(|line| line.strip_prefix(key)?.strip_prefix(':'));
        values.next().unwrap_or_default().trim()
    }

    fn numbers(&self, key: &str) -> impl Iterator<Item = u32> {
        self.text(key).split_whitespace().filter_map(|word| word.parse().ok())
    }

    fn number(&self, key: &str) -> u32 {
        self.numbers(key).next().unwrap_or(0)
    }

    /// Whether a signal waits for the process, or for this thread.
    pub fn is_pending(&self, signal: i32) -> bool {
        let has = |key| u64::from_str_radix(self.text(key), 16).unwrap_or(0) >> (signal - 1) & 1;
        has("ShdPnd") | has("SigPnd") != 0
    }
}

impl Process {
    pub fn path(self, entry: &str) -> PathBuf {
        format!("/proc/{}/{entry}", self.0).into()
    }

    pub fn status(self) -> Result<Status, Obstacle> {
        Ok(Status(String::from_utf8_lossy(&fs::read(self.path("status"))?).into_owned()))
    }

    pub fn is_stopped(self) -> bool {
        self.status().is_ok_and(|status| status.text("State").starts_with('T'))
    }

    pub fn has_ended(self) -> bool {
        !self.status().is_ok_and(|status| !status.text("State").starts_with(['Z', 'X']))
    }

    pub fn command(self) -> Vec<String> {
        let words = fs::read(self.path("cmdline")).unwrap_or_default();
        let words = String::from_utf8_lossy(&words);
        words.trim_end_matches('\0').split('\0').map(String::from).collect()
    }

    pub fn threads(self) -> Result<Vec<Pid>, Obstacle> {
        let names = fs::read_dir(self.path("task"))?.flatten().map(|entry| entry.file_name());
        Ok(names.filter_map(|name| name.to_str()?.parse().ok()).map(Pid::from_raw).collect())
    }

    /// Whether a recorder is in it.
    pub fn is_recorded(self) -> bool {
        let maps = fs::read(self.path("maps")).unwrap_or_default();
        String::from_utf8_lossy(&maps).contains("/memfd:pinball-control")
    }

    /// What can be told without permission to trace it.
    pub fn check_identity(self) -> Result<(), Obstacle> {
        let status = self.status()?;
        match (status.number("Tgid"), status.number("TracerPid")) {
            (leader, _) if leader != self.0.as_raw() as u32 => Err(Obstacle::Thread(leader)),
            _ if status.text("State").starts_with('Z') => Err(if status.number("Threads") > 1 {
                Obstacle::NoMainThread
            } else {
                Obstacle::Gone
            }),
            _ if self.0 == Pid::parent() || status.text("VmSize").is_empty() => {
                Err(Obstacle::NoProgram)
            }
            (_, 0) => Ok(()),
            (_, tracer) => Err(Obstacle::Traced(tracer)),
        }
    }

    pub fn check(self) -> Result<(), Obstacle> {
        let mut open = 0;
        for entry in fs::read_dir(self.path("fd"))?.flatten() {
            open += 1;
            if fs::read_link(entry.path()).is_ok_and(|it| it.as_os_str() == "anon_inode:[io_uring]")
            {
                return Err(Obstacle::Uses("io_uring".into()));
            }
        }
        let limits = fs::read_to_string(self.path("limits"))?;
        let limit = limits.lines().find_map(|line| line.strip_prefix("Max open files"));
        let limit = limit.and_then(|values| values.split_whitespace().next()?.parse().ok());
        if open + DESCRIPTORS_NEEDED > limit.unwrap_or(u64::MAX) {
            return Err(Obstacle::NoDescriptors);
        }
        let (parent, own) = (self.status()?.number("PPid"), Self(Pid::this()).status()?);
        // SAFETY: it only compares.
        if unsafe { libc::syscall(libc::SYS_kcmp, self.0.as_raw(), parent, KCMP_VM, 0, 0) } == 0 {
            return Err(Obstacle::VforkChild);
        }
        let mut threads = self.threads()?.into_iter().filter_map(|tid| Self(tid).status().ok());
        threads.try_for_each(|thread| check_thread(&thread, &own))
    }

    /// The likeliest reason why we may not trace it.
    pub fn why_forbidden(self) -> Obstacle {
        let Ok(status) = self.status() else { return Obstacle::Gone };
        let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
        let (user, group) = (geteuid().as_raw(), getegid().as_raw());
        let is_ours = status.numbers("Uid").all(|id| id == user)
            && status.numbers("Gid").all(|id| id == group);
        let tracer = self.threads().into_iter().flatten().find_map(|tid| {
            let tracer = Self(tid).status().ok()?.number("TracerPid");
            (tracer != 0 && tracer != std::process::id()).then_some(tracer)
        });
        match (tracer, scope.trim().parse().unwrap_or(0)) {
            (Some(tracer), _) => Obstacle::Traced(tracer),
            (_, 3) => Obstacle::YamaForGood,
            _ if user == 0 => Obstacle::Forbidden,
            _ if !is_ours => Obstacle::OtherUser(status.number("Uid"), status.number("Gid")),
            _ if fs::metadata(self.path("mem")).is_ok_and(|it| it.uid() != user) => {
                Obstacle::NotDumpable
            }
            (_, 0) => Obstacle::Forbidden,
            (_, scope) => Obstacle::Yama(scope),
        }
    }
}

/// A filter cannot be read without privileges. As many as we have ourselves are a container's.
fn check_thread(thread: &Status, own: &Status) -> Result<(), Obstacle> {
    if ["Seccomp", "Seccomp_filters"].iter().any(|key| thread.number(key) > own.number(key))
        || thread.number("Seccomp") == libc::SECCOMP_MODE_STRICT
    {
        Err(Obstacle::Filtered)
    } else if thread.text("x86_Thread_features").contains("shstk") {
        Err(Obstacle::Uses("a shadow stack".into()))
    } else {
        Ok(())
    }
}
