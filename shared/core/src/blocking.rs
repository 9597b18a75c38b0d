//! Runs work that blocks, off the threads that run tasks.

use std::io;

/// Starts `work` at once. If it panics, that is an I/O error.
pub fn blocking<T: Send + 'static, E: From<io::Error> + Send + 'static>(
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> impl Future<Output = Result<T, E>> {
    let task = tokio::task::spawn_blocking(work);
    async { task.await.map_err(io::Error::from)? }
}
