//! Users as Docker names them (`name`, `uid`, `name:group`), looked up without the image's libc.

use std::fs::{self, File};
use std::io::Read;

use crate::folder::open_regular;

const MAX_TABLE: u64 = 4 << 20;

#[derive(Clone)]
pub struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: String,
}

pub struct Accounts {
    passwd: String,
    group: String,
}

impl Accounts {
    pub fn read() -> Self {
        let table = |path| {
            let mut bytes = Vec::new();
            let file = fs::canonicalize(path).and_then(|path| open_regular(&path, File::options().read(true)));
            // An image with no such table still has numeric users.
            let _ = file.and_then(|file| file.take(MAX_TABLE).read_to_end(&mut bytes));
            String::from_utf8_lossy(&bytes).into_owned()
        };
        Self { passwd: table("/etc/passwd"), group: table("/etc/group") }
    }

    pub fn find(&self, wanted: &str) -> Option<User> {
        let (name, group) = wanted.split_once(':').map_or((wanted, None), |(name, group)| (name, Some(group)));
        let mut user = match rows(&self.passwd).find(|row| row[0] == name || row[2] == name).as_deref() {
            Some([name, _, uid, gid, _, home, ..]) => User {
                name: name.to_string(),
                uid: uid.parse().ok()?,
                gid: gid.parse().ok()?,
                groups: Vec::new(),
                home: home.to_string(),
            },
            _ => User { name: name.into(), uid: id(name)?, gid: 0, groups: Vec::new(), home: "/".into() },
        };
        if let Some(group) = group {
            user.gid = id(group).or_else(|| rows(&self.group).find(|row| row[0] == group)?[2].parse().ok())?;
        } else {
            let joined = rows(&self.group).filter(|row| row[3].split(',').any(|member| member == user.name));
            user.groups = joined.filter_map(|row| row[2].parse().ok()).collect();
        }
        user.groups.push(user.gid);
        Some(user)
    }
}

fn id(name: &str) -> Option<u32> {
    if name == "root" { Some(0) } else { name.parse().ok() }
}

fn rows(table: &str) -> impl Iterator<Item = Vec<&str>> {
    table.lines().map(|line| line.split(':').collect::<Vec<_>>()).filter(|row| row.len() >= 4)
}
