//! Joins the parts of the guest, which lie beside it, and becomes the guest.
//!
//! This brings the guest into a Kubernetes pod without running anything of the image's. A file there comes from a
//! ConfigMap and holds 1 MiB at most, which a static C library alone almost fills. So this uses none.

// The build script of evalq-sandbox is alone in building it with `panic = "abort"`.
#![cfg_attr(any(panic = "abort", not(target_os = "linux")), no_main)]
#![cfg_attr(panic = "abort", no_std)]
#![cfg(target_os = "linux")]
#![expect(unsafe_code, reason = "it makes its system calls itself")]

use syscalls::{Errno, Sysno, syscall};

/// `GUEST_FOLDER` in evalq-sandbox. The parts are `0`, `1` and so on.
const FOLDER: &core::ffi::CStr = c"/dev/.evalq-guest";

/// The entry point. The stack holds the number of arguments, then the arguments and the variables.
#[unsafe(naked)]
#[unsafe(no_mangle)]
extern "C" fn start() -> ! {
    #[cfg(target_arch = "x86_64")]
    core::arch::naked_asm!("mov rdi, rsp", "call {}", sym load);
    #[cfg(target_arch = "aarch64")]
    core::arch::naked_asm!("mov x0, sp", "bl {}", sym load);
}

unsafe extern "C" fn load(stack: *const usize) -> ! {
    // SAFETY: the kernel has laid out the stack, and ends each list on it with a null.
    let failed = unsafe { become_guest(stack.add(1), stack.add(*stack + 2)) };
    exit(failed.err().map_or(0, Errno::into_raw))
}

unsafe fn become_guest(arguments: *const usize, variables: *const usize) -> Result<usize, Errno> {
    // SAFETY: every pointer is to a string or a list that ends with a null.
    unsafe {
        let guest = syscall!(Sysno::memfd_create, c"guest".as_ptr(), libc::MFD_CLOEXEC)?;
        let folder = syscall!(Sysno::openat, libc::AT_FDCWD, FOLDER.as_ptr(), libc::O_CLOEXEC)?;
        for digit in b'0'..=b'9' {
            let name = [digit, 0];
            let part = match syscall!(Sysno::openat, folder, name.as_ptr(), libc::O_CLOEXEC) {
                Err(Errno::ENOENT) => break,
                opened => opened?,
            };
            while syscall!(Sysno::sendfile, guest, part, 0, 1 << 30)? > 0 {}
        }
        syscall!(Sysno::execveat, guest, c"".as_ptr(), arguments, variables, libc::AT_EMPTY_PATH)
    }
}

fn exit(code: i32) -> ! {
    loop {
        // SAFETY: it takes no pointer.
        let _ = unsafe { syscall!(Sysno::exit, code) };
    }
}

#[cfg(panic = "abort")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    exit(libc::EINVAL)
}

#[cfg(not(panic = "abort"))]
fn main() {}
