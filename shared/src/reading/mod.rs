//! Reads answers as people and models write them. Scorers read replies with this, and the checks read targets.

pub mod number;
