
pub mod sandboxes;
