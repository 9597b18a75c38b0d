//! Bounds the memory and the time of one rendering.
//!
//! Memory is charged to the engine's fuel. The engine counts a list by its slots, though one slot may hold a long text,
//! and it counts a text only once it is built. So `(['x' * 999999] * 9999) ~ ''` would build ten gigabytes first. Here
//! all that goes into a list or a map is charged in full, after which turning it into text is bounded too.
//!
//! Fuel does not bound time, since one step may compare or index a long text. So every charge also reads a clock.

use std::cell::Cell;
use std::time::{Duration, Instant};

use minijinja::value::ValueKind;
use minijinja::{Error, State, Value, filters};
use rustix::time::{ClockId, clock_gettime};

use super::error::Misuse;

/// One unit covers a step or [`BYTES_PER_UNIT`], so a render handles at most 128 MiB.
pub(super) const FUEL: u64 = 2 << 20;
const BYTES_PER_UNIT: u64 = 64;
/// The widest step of indented JSON.
pub(super) const MAX_INDENT: usize = 16;
/// Of the thread's own processor time, to which neither load nor a stopped process adds.
const MAX_TIME: Duration = Duration::from_secs(1);
/// Processor time takes a system call to read, so a rendering is timed only once it has lasted this long.
const UNTIMED: Duration = Duration::from_millis(10);
pub(super) const EXCEEDED: &str = "the template takes over 2 million steps, 128 MiB of text or 1 s of processor time";

thread_local! {
    /// When the rendering began, and the processor time when that was first read.
    static CLOCK: Cell<(Instant, Option<Duration>)> = Cell::new((Instant::now(), None));
}

pub(super) fn start_clock() {
    CLOCK.set((Instant::now(), None));
}

pub(super) fn check_clock() -> Result<(), Error> {
    let (began, first) = CLOCK.get();
    if began.elapsed() < UNTIMED {
        return Ok(());
    }
    let used = Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    CLOCK.set((began, first.or(Some(used))));
    // How far a rendering gets in that time depends on the machine, so it must never decide a score.
    if first.is_some_and(|first| used > first + MAX_TIME) { Err(Misuse(EXCEEDED.into()).into()) } else { Ok(()) }
}

/// Charges for a value as if it were written out, and gives the units that this took. With `is_strict`, anything
/// undefined in it is an error, which the engine's strict mode lets through inside a list or a map.
pub(super) fn charge(state: &State, value: &Value, is_strict: bool) -> Result<u64, Error> {
    check_clock()?;
    let (mut pending, mut paid) = (vec![(value.clone(), 0)], 0);
    while let Some((value, depth)) = pending.pop() {
        let (known, below) = (pending.len(), |item| (item, depth + 1));
        match value.kind() {
            // The engine's own refusal is the one that knows the name.
            ValueKind::Undefined if is_strict => drop(filters::bool(state, &value)?),
            ValueKind::Seq | ValueKind::Iterable => pending.extend(value.try_iter()?.take(FUEL as usize).map(below)),
            ValueKind::Map => {
                let entries = value.try_iter()?.flat_map(|key| [value.get_item(&key).ok(), Some(key)]);
                pending.extend(entries.flatten().map(below));
            }
            _ => {}
        }
        let bytes = value.as_str().map_or(0, str::len) + depth * MAX_INDENT;
        let units = (pending.len() - known) as u64 + bytes as u64 / BYTES_PER_UNIT;
        state.consume_fuel(units)?;
        paid += units;
    }
    Ok(paid)
}

/// For an operand, or for what a filter has made. The engine has counted it already if it is text.
pub(super) fn charge_result(state: &State, made: Value) -> Result<Value, Error> {
    if made.as_object().is_some() { charge(state, &made, false).map(drop) } else { check_clock() }.map(|()| made)
}

/// Charges in advance for the filters and methods whose result or work can be many times the size of what they are
/// given.
pub(super) fn charge_growth(state: &State, name: &str, subject: &Value, arguments: &[Value]) -> Result<(), Error> {
    let (text, first) = (subject.as_str().unwrap_or_default(), arguments.first());
    let units = match (name, first.and_then(Value::as_str)) {
        ("split", Some(separator)) => text.matches(separator).count() as u64,
        ("split", None) => text.split_whitespace().count() as u64,
        ("lines" | "splitlines", _) => text.lines().count() as u64,
        ("trim" | "strip" | "lstrip" | "rstrip", Some(letters)) => (text.len() / 64 * (letters.len() / 64)) as u64,
        // The filter is given the separator, and the method is given the items.
        ("join", _) => first.map_or(0, |other| length(subject).saturating_mul(length(other)) / BYTES_PER_UNIT),
        ("format", _) => {
            let mut widest = 1;
            for argument in arguments {
                widest = charge(state, argument, true)?.max(widest);
            }
            let fields = text.split('{').skip(1).filter_map(|rest| Some(rest.split_once('}')?.0));
            let widths = fields.flat_map(|field| field.split(|c: char| !c.is_ascii_digit()).flat_map(str::parse));
            let padding = widths.fold(0, u64::saturating_add) / BYTES_PER_UNIT;
            text.matches(['%', '{']).count() as u64 * widest + padding
        }
        _ => 0,
    };
    state.consume_fuel(units)
}

fn length(value: &Value) -> u64 {
    value.as_str().map(str::len).or_else(|| value.len()).unwrap_or(1) as u64
}
