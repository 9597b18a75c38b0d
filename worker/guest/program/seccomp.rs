//! Stops commands that have the guest's own ids from ending it by lowering its limits. That would look like a failure
//! of the infrastructure, and give the agent another attempt.

use evalq_guest::protocol::GUEST_THREADS;
use linux_raw_sys::general::RLIMIT_CPU;
use seccompiler::SeccompCmpArgLen::{Dword, Qword};
use seccompiler::SeccompCmpOp::{Eq, Le, Ne};
use seccompiler::{BpfProgram, SeccompAction, SeccompCondition, SeccompFilter, SeccompRule, TargetArch};

/// `prlimit64`, in each ABI that a process can use.
#[cfg(target_arch = "x86_64")]
const PRLIMIT: &[i64] = &[
    libc::SYS_prlimit64,
    libc::SYS_prlimit64 | linux_raw_sys::general::__X32_SYSCALL_BIT as i64,
    syscalls::x86::Sysno::prlimit64 as i64,
];
#[cfg(not(target_arch = "x86_64"))]
const PRLIMIT: &[i64] = &[libc::SYS_prlimit64, syscalls::arm::Sysno::prlimit64 as i64];

pub fn protect_limits() -> seccompiler::Result<()> {
    let (pid, resource, new_limit) = (0, 1, 2);
    let sets_anothers = [SeccompCondition::new(pid, Dword, Ne, 0)?, SeccompCondition::new(new_limit, Qword, Ne, 0)?];
    let rule = |condition| SeccompRule::new([&sets_anothers[..], &[condition]].concat());
    let rules = vec![
        // The guest's permanent threads have the first ids.
        rule(SeccompCondition::new(pid, Dword, Le, GUEST_THREADS)?)?,
        rule(SeccompCondition::new(resource, Dword, Eq, RLIMIT_CPU.into())?)?,
    ];
    let calls = PRLIMIT.iter().map(|&call| (call, rules.clone())).collect();
    let denial = SeccompAction::Errno(libc::EPERM as u32);
    let program = BpfProgram::try_from(SeccompFilter::new(calls, SeccompAction::Allow, denial, TargetArch::x86_64)?)?;
    // The program starts by killing a process of any other architecture, which would stop 32-bit programs.
    let check = program.iter().position(|instruction| instruction.k == libc::SECCOMP_RET_KILL_PROCESS);
    seccompiler::apply_filter(&program[check.map_or(0, |last| last + 1)..])
}
