//! The rules for `function` and `python`. Whether the code itself is right is found by importing it.

use evalq_core::diagnostics::excerpt;
use evalq_core::plan::{PythonSpec, split_function};

use super::Checks;
use crate::spec::collector::Key;

impl Checks<'_> {
    pub(super) fn function(&mut self, holder: &Key, function: &str) {
        let key = holder.join("function");
        match split_function(function) {
            Some((file, _)) => self.python_file(&key, file),
            None => {
                let message = format!("`{}` is not a file and a function, such as `shop.py:lookup`", excerpt(function));
                self.collector.refuse(&key, message);
            }
        }
    }

    pub(super) fn python(&mut self, python: &PythonSpec) {
        let key = Key::top("python");
        python.files.iter().enumerate().for_each(|(n, file)| self.python_file(&key.join("files").join(n), file));
        python.models.iter().enumerate().for_each(|(n, model)| self.model(&key.join("models").join(n), model));
    }

    fn python_file(&mut self, key: &Key, file: &str) {
        self.literal(key, Some(&file.into()));
        if file.split('/').any(|part| part == "..") {
            self.collector.refuse(key, "this must be in the eval's folder, and be written without `..`");
        }
    }
}
