# shellcheck shell=bash
# Finds out what the other scripts need, and installs it on Debian and its relatives. They source this file.

PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin:/usr/sbin:/sbin
timeout_seconds=180
missing_packages=()
missing_things=()

say() {
    echo "==> $*" >&2
}

fail() {
    echo "$0: $*" >&2
    exit 1
}

has() {
    command -v "$1" >/dev/null
}

# await WHAT TEST...
await() {
    local what=$1 deadline=$((SECONDS + timeout_seconds))
    shift
    until "$@" >/dev/null 2>&1; do
        ((SECONDS < deadline)) || fail "not within $timeout_seconds s: $what"
        sleep 0.5
    done
}

as_root() {
    if ((UID == 0)); then
        "$@"
    elif has sudo; then
        sudo "$@"
    else
        fail "there is no sudo. Run this as root, then try again: $*"
    fi
}

# need PACKAGE WHAT [TEST...]: notes Debian's PACKAGE as missing unless TEST passes, or WHAT is a program on the PATH.
need() {
    local package=$1 what=$2
    shift 2
    (($#)) || set -- has "$what"
    "$@" >/dev/null 2>&1 && return
    missing_packages+=("$package")
    missing_things+=("$what")
}

# rustup comes as a script from the web, and running one is for the user to decide.
need_rust() {
    local wanted found
    wanted=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
    found=$(cargo --version 2>/dev/null) ||
        fail "Rust $wanted or later is needed, and Debian's is too old. Install it from https://rustup.rs, then try again."
    read -r _ found _ <<<"$found"
    [[ $(printf '%s\n' "$wanted" "$found" | sort -V | head -n 1) == "$wanted" ]] ||
        fail "Rust $wanted or later is needed, and this is $found. Run \`rustup update\`, or see https://rustup.rs."
}

need_to_build_and_run() {
    [[ $(uname) == Linux ]] || fail "this needs Linux, for the bubblewrap sandbox"
    need_rust
    need build-essential "a C toolchain" cc -fsyntax-only -include stdio.h -x c /dev/null
    need ca-certificates "root certificates" compgen -G '/etc/ssl/certs/*'
    need bubblewrap bwrap
}

install_missing() {
    ((${#missing_packages[@]})) || return 0
    has apt-get || fail "install these, then try again:$(printf '\n  %s' "${missing_things[@]}")"
    say "Installing with apt-get: ${missing_packages[*]}"
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
        -o DPkg::Lock::Timeout=300 "${missing_packages[@]}"
    missing_packages=() missing_things=()
}

# use_conda_programs NAME PROGRAM PACKAGE...: unless PROGRAM is on the PATH, puts conda-forge's PACKAGEs there.
use_conda_programs() {
    local folder=${XDG_CACHE_HOME:-$HOME/.cache}/evalq-test/$1 program=$2 installer
    shift 2
    has "$program" && return
    PATH=$folder/bin:$PATH
    has "$program" && return
    for installer in micromamba mamba conda; do
        has "$installer" || continue
        say "Installing from conda-forge in $folder: $*"
        "$installer" create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge "$@"
        return
    done
    fail "\`$program\` is needed. Install micromamba, or put it on the PATH, then try again."
}
