mod cells;
mod formats;
mod hub;
mod shaping;
