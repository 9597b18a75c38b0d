//! The OCI configuration of one container: what Docker would give it.

use std::path::{Path, PathBuf};

use evalq_core::plan::Programs;
use evalq_guest::protocol::{DUPLEX_FLAG, PRIVATE_FOLDER_CAPABILITY, SCRATCH};
use evalq_guest::shim::ROOTFS;
use rustix::process::{Resource, geteuid, getrlimit};
use serde_json::{Value, json};

use crate::backends::container::{Connection, ContainerPlan};
use crate::guest::{GUEST_FOLDER, SCRATCH_SIZE, SHARED_MEMORY};
use crate::resources::host;

const CAPABILITIES: &str = "CHOWN DAC_OVERRIDE FSETID FOWNER SETGID SETUID SETFCAP SETPCAP NET_BIND_SERVICE SYS_CHROOT \
    KILL AUDIT_WRITE";
/// The guest gives these up before it runs anything.
const FOR_NETWORK: [&str; 2] = ["NET_ADMIN", "NET_RAW"];
const HIDDEN: &str = "/proc/acpi /proc/asound /proc/interrupts /proc/kcore /proc/keys /proc/latency_stats \
    /proc/sched_debug /proc/scsi /proc/timer_list /proc/timer_stats /sys/devices/virtual/powercap /sys/firmware";
const READ_ONLY: &str = "/proc/bus /proc/fs /proc/irq /proc/sys /proc/sysrq-trigger";
/// These change the host, make namespaces or mounts, or reach parts of the kernel that no namespace divides.
const FORBIDDEN_CALLS: &str = "_sysctl acct add_key bpf clock_settime clock_settime64 create_module delete_module \
    fanotify_init finit_module fsconfig fsmount fsopen fspick get_kernel_syms get_mempolicy init_module \
    io_uring_enter io_uring_register io_uring_setup ioperm iopl kcmp kexec_file_load kexec_load keyctl lookup_dcookie \
    mbind migrate_pages mount mount_setattr move_mount move_pages nfsservctl open_by_handle_at open_tree \
    perf_event_open pidfd_getfd pivot_root process_madvise query_module quotactl quotactl_fd reboot request_key \
    set_mempolicy setdomainname sethostname setns settimeofday stime swapoff swapon sysfs syslog umount umount2 \
    unshare uselib userfaultfd ustat vhangup vm86 vm86old";
const CLONE_NEWUSER: u64 = 0x1000_0000;
/// Sockets for the kernel's ciphers, and for the machine that runs this one.
const FORBIDDEN_FAMILIES: [u64; 2] = [38, 40];
const ENOSYS: u32 = 38;
const CPU_PERIOD: f64 = 100_000.0;
/// The kernel takes no smaller quota.
const LEAST_CPU_QUOTA: f64 = 1000.0;
/// What a process starts with under Docker.
const RLIMITS: [(&str, Resource, u64); 7] = [
    ("NOFILE", Resource::Nofile, 1 << 20),
    ("STACK", Resource::Stack, 8 << 20),
    ("CPU", Resource::Cpu, u64::MAX),
    ("FSIZE", Resource::Fsize, u64::MAX),
    ("AS", Resource::As, u64::MAX),
    ("DATA", Resource::Data, u64::MAX),
    ("NPROC", Resource::Nproc, u64::MAX),
];

pub struct Bind {
    pub source: PathBuf,
    pub target: String,
    pub read_only: bool,
}

pub struct Config<'a> {
    pub plan: &'a ContainerPlan,
    pub connection: Connection,
    pub guest: &'a Path,
    pub volumes: Vec<Bind>,
    /// Its name, if the container gets one.
    pub cgroup: Option<&'a str>,
    pub has_one_user: bool,
}

impl Config<'_> {
    pub fn to_json(&self) -> Value {
        let for_network = FOR_NETWORK.into_iter().filter(|_| self.connection != Connection::None);
        let capabilities = CAPABILITIES.split(' ').chain(for_network).map(|name| format!("CAP_{name}"));
        let capabilities = Vec::from_iter(capabilities.chain([PRIVATE_FOLDER_CAPABILITY.into()]));
        // Only groups that the user namespace has may be named.
        let pinging = if geteuid().is_root() { "0 2147483647" } else { "0 0" };
        let namespaces = ["pid", "network", "ipc", "uts", "mount"].into_iter().chain(self.cgroup.map(|_| "cgroup"));
        json!({
            "ociVersion": "1.0.2",
            "root": {"path": ROOTFS},
            "hostname": self.plan.hostname(self.connection),
            "process": {
                "args": [format!("{GUEST_FOLDER}/guest"), DUPLEX_FLAG],
                "cwd": "/",
                // Or runc reads the image's own /etc/passwd.
                "env": ["HOME=/"],
                "user": {"uid": 0, "gid": 0},
                "capabilities": {"bounding": capabilities, "effective": capabilities, "permitted": capabilities},
                "noNewPrivileges": !self.plan.has_setuid,
                "rlimits": rlimits(),
            },
            "mounts": self.mounts(),
            "linux": {
                "namespaces": Vec::from_iter(namespaces.map(|kind| json!({"type": kind}))),
                "cgroupsPath": self.cgroup,
                "resources": self.cgroup.map(|_| self.resources()),
                "sysctl": {"net.ipv4.ip_unprivileged_port_start": "0", "net.ipv4.ping_group_range": pinging},
                "maskedPaths": Vec::from_iter(HIDDEN.split(' ')),
                "readonlyPaths": Vec::from_iter(READ_ONLY.split(' ')),
                "seccomp": seccomp(),
            },
        })
    }

    fn mounts(&self) -> Vec<Value> {
        let mount = |target: &str, kind: &str, options: &str| json!({"destination": target, "type": kind, "source": kind, "options": Vec::from_iter(options.split(','))});
        let bind = |source: &Path, target: &str, read_only| {
            let options = ["bind", "nodev", if read_only { "ro" } else { "rw" }];
            json!({"destination": target, "type": "bind", "source": source.to_string_lossy(), "options": options})
        };
        let terminals = if self.has_one_user { "" } else { ",gid=5" };
        let mut mounts = vec![
            mount("/proc", "proc", "nosuid,noexec,nodev"),
            mount("/dev", "tmpfs", "nosuid,strictatime,mode=755,size=64m"),
            mount("/dev/pts", "devpts", &format!("nosuid,noexec,newinstance,ptmxmode=0666,mode=0620{terminals}")),
            mount("/dev/shm", "tmpfs", &format!("nosuid,noexec,nodev,mode=1777,size={SHARED_MEMORY}")),
            mount("/dev/mqueue", "mqueue", "nosuid,noexec,nodev"),
            mount("/sys", "sysfs", "nosuid,noexec,nodev,ro"),
            mount(SCRATCH, "tmpfs", &format!("nosuid,nodev,mode=711,size={SCRATCH_SIZE}")),
            bind(self.guest.parent().unwrap_or(self.guest), GUEST_FOLDER, true),
        ];
        mounts.extend(self.cgroup.map(|_| mount("/sys/fs/cgroup", "cgroup", "nosuid,noexec,nodev,ro")));
        if let Some(Programs { folder, .. }) = &self.plan.programs {
            mounts.push(bind(folder, Programs::FOLDER, true));
            mounts.push(mount(
                Programs::STATE,
                "tmpfs",
                &format!("nosuid,nodev,mode=755,size={}", Programs::STATE_SIZE),
            ));
        }
        mounts.extend(self.volumes.iter().map(|it| bind(&it.source, &it.target, it.read_only)));
        mounts
    }

    fn resources(&self) -> Value {
        let limits = self.plan.limits;
        let quota = (self.plan.cores * CPU_PERIOD).max(LEAST_CPU_QUOTA) as u64;
        json!({
            // Runc adds the usual devices to these.
            "devices": [{"allow": false, "access": "rwm"}],
            // `swap` is the two together. A kernel may lack that limit, which matters only where there is swap.
            "memory": {"limit": limits.memory, "swap": host::has_swap().then_some(limits.memory)},
            "pids": {"limit": limits.processes},
            "cpu": limits.cpus.map(|_| json!({"quota": quota, "period": CPU_PERIOD as u64})),
        })
    }
}

/// In place of those of the shell that started the worker, as far as its hard limits allow.
fn rlimits() -> [Value; RLIMITS.len()] {
    RLIMITS.map(|(name, resource, usual)| {
        let hard = getrlimit(resource).maximum.unwrap_or(u64::MAX);
        json!({"type": format!("RLIMIT_{name}"), "soft": usual.min(hard), "hard": hard})
    })
}

fn seccomp() -> Value {
    let has_bits = |index: u8, mask: u64, bits: u64| json!({"index": index, "op": "SCMP_CMP_MASKED_EQ", "value": mask, "valueTwo": bits});
    let forbid = |name, conditions: &[Value]| json!({"names": [name], "action": "SCMP_ACT_ERRNO", "args": conditions});
    let mut rules = vec![
        json!({"names": Vec::from_iter(FORBIDDEN_CALLS.split(' ')), "action": "SCMP_ACT_ERRNO"}),
        // Its flags cannot be seen from a filter. With this answer, a C library falls back on `clone`.
        json!({"names": ["clone3"], "action": "SCMP_ACT_ERRNO", "errnoRet": ENOSYS}),
        // Any other namespace takes a capability that only this one would give.
        forbid("clone", &[has_bits(0, CLONE_NEWUSER, CLONE_NEWUSER)]),
    ];
    // Libseccomp also puts such a rule on `socketcall`, less its first condition, which would leave 32-bit programs
    // with no sockets. The second holds for every type of socket, and not for the pointer that `socketcall` has there.
    let of_family = |family| [has_bits(0, u32::MAX.into(), family), has_bits(1, 0xfff0_0000, 0)];
    rules.extend(FORBIDDEN_FAMILIES.map(|family| forbid("socket", &of_family(family))));
    let architectures = match std::env::consts::ARCH {
        "x86_64" => &["SCMP_ARCH_X86_64", "SCMP_ARCH_X86"][..],
        "aarch64" => &["SCMP_ARCH_AARCH64", "SCMP_ARCH_ARM"],
        _ => &[],
    };
    json!({"defaultAction": "SCMP_ACT_ALLOW", "architectures": architectures, "syscalls": rules})
}
