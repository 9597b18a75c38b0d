//! A runtime's seccomp filter is wider for a container that starts with `SYS_ADMIN`, and stays so once that is given up.
//! This denies again those of the further calls that need no capability.

#![expect(unsafe_code, reason = "the library's own way to apply a filter would also stop setuid programs")]

use std::io;

use seccompiler::SeccompCmpArgLen::Dword;
use seccompiler::SeccompCmpOp::MaskedEq;
use seccompiler::{BpfProgram, SeccompAction, SeccompCondition, SeccompFilter, SeccompRule, TargetArch};

/// One way to make system calls.
struct Abi {
    /// As `seccomp_data` has it.
    arch: u32,
    /// Each of these is added to the numbers in turn.
    offsets: &'static [i64],
    denied: [i64; 5],
    /// These are denied only for a new user namespace, in which a process would have every capability.
    with_flags: [i64; 2],
}

macro_rules! abi {
    ($arch:ident, $table:ty, $offsets:expr) => {{
        type Call = $table;
        Abi {
            arch: linux_raw_sys::ptrace::$arch,
            offsets: $offsets,
            denied: [Call::bpf, Call::clone3, Call::fanotify_init, Call::perf_event_open, Call::syslog]
                .map(|call| call as i64),
            with_flags: [Call::clone, Call::unshare].map(|call| call as i64),
        }
    }};
}

pub fn deny_what_sys_admin_opened() -> io::Result<()> {
    #[cfg(target_arch = "x86_64")]
    let abis = [
        abi!(AUDIT_ARCH_X86_64, syscalls::Sysno, &[0, linux_raw_sys::general::__X32_SYSCALL_BIT as i64]),
        abi!(AUDIT_ARCH_I386, syscalls::x86::Sysno, &[0]),
    ];
    #[cfg(not(target_arch = "x86_64"))]
    let abis = [abi!(AUDIT_ARCH_AARCH64, syscalls::Sysno, &[0]), abi!(AUDIT_ARCH_ARM, syscalls::arm::Sysno, &[0])];

    for abi in abis {
        let mut program = filter(&abi).map_err(io::Error::other)?;
        let header = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr().cast() };
        // SAFETY: the header describes `program`, whose instructions have the kernel's layout.
        if unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const header) } != 0 {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(())
}

fn filter(abi: &Abi) -> seccompiler::Result<BpfProgram> {
    let flag = libc::CLONE_NEWUSER as u64;
    let new_user = SeccompRule::new(vec![SeccompCondition::new(0, Dword, MaskedEq(flag), flag)?])?;
    let rules = abi.denied.map(|call| (call, vec![])).into_iter();
    let rules = rules.chain(abi.with_flags.map(|call| (call, vec![new_user.clone()])));
    let calls = rules.flat_map(|(call, rules)| abi.offsets.iter().map(move |offset| (call + offset, rules.clone())));
    // With this error, the C library falls back from `clone3`, whose flags no filter can read, to `clone`.
    let denial = SeccompAction::Errno(libc::ENOSYS as u32);
    let filter = SeccompFilter::new(calls.collect(), SeccompAction::Allow, denial, TargetArch::x86_64)?;
    let mut program = BpfProgram::try_from(filter)?;
    // The program loads the architecture, compares it, and kills a process of any other. That has a filter of its own.
    (program[1].k, program[2].k) = (abi.arch, libc::SECCOMP_RET_ALLOW);
    Ok(program)
}
