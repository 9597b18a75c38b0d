//! Drives the built binary as a user would, against real services and sandboxes. Only the model is a stand-in.
//!
//! Run these with `scripts/test --test e2e`, or after `scripts/services up && eval "$(scripts/services env)"`.

#![cfg(test)]

mod support;

mod agents;
mod api;
mod atif;
mod chaos;
mod cluster;
mod containers;
mod contention;
mod control;
mod datasets;
mod deploy;
mod docs;
mod events;
mod files;
mod follow;
mod forks;
mod functions;
mod guides;
mod harbor;
mod inspect;
mod layers;
mod limits;
mod manual;
mod metrics;
mod named_agents;
mod network;
mod outcomes;
mod people;
mod recovery;
mod released;
mod replies;
mod reports;
mod reuse;
mod runs;
mod scoring;
mod sharing;
mod shell;
mod slow_clients;
mod steering;
mod storage;
mod tables;
mod telemetry;
mod throttling;
mod tls;
mod tools;
mod web;
