//! One suite that every sandbox backend passes, and what only one backend does.
//! Needs bubblewrap, runc, Docker and the image in `EVALQ_TEST_IMAGE`: Debian with python3 and procps.
//! The tests on Kubernetes are ignored, and `scripts/check-kubernetes suite` runs them.

#![cfg(test)]

mod bubblewrap;
mod builds;
mod commands;
mod docker;
mod files;
mod hostile;
mod images;
mod kubernetes;
mod lab;
mod native;
mod network;
mod services;
mod snapshots;

/// Makes each `async fn name(lab: &Lab)` a test on every backend.
macro_rules! on_every_backend {
    ($($name:ident),* $(,)?) => {
        mod on_bubblewrap {
            $(#[tokio::test]
            async fn $name() {
                crate::lab::Lab::bubblewrap().test(super::$name).await;
            })*
        }
        crate::with_an_image!($($name),*);
    };
}
use on_every_backend;

/// The same, for the backends that run images.
macro_rules! with_an_image {
    ($($name:ident),* $(,)?) => {
        mod on_native {
            $(#[tokio::test]
            async fn $name() {
                crate::lab::Lab::native().test(super::$name).await;
            })*
        }
        mod on_docker {
            $(#[tokio::test]
            async fn $name() {
                crate::lab::Lab::docker().test(super::$name).await;
            })*
        }
        mod on_kubernetes {
            $(#[tokio::test]
            #[ignore = "needs Kubernetes"]
            async fn $name() {
                crate::lab::Lab::kubernetes().test(super::$name).await;
            })*
        }
    };
}
use with_an_image;
