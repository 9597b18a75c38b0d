mod formats;
mod hub;
mod shaping;
