
pub mod sandboxes;
pub mod models;

pub mod scorers;
