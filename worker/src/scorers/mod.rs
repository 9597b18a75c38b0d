//! Turns a trial into scores.

pub mod judge;

pub mod text;
