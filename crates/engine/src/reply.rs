use outboxd_base::Result;

/// An answer that can be awaited on any thread.
pub trait Reply<T>: Future<Output = Result<T>> + Send {}
impl<T, F: Future<Output = Result<T>> + Send> Reply<T> for F {}
