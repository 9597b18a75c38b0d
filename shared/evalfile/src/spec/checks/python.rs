//! The rules for `function`, `python` and `metrics`. Whether the code itself is right is found by importing it.

use evalq_core::diagnostics::excerpt;
use evalq_core::plan::{PythonFunction, PythonSpec, split_function};
use indexmap::IndexMap;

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

    pub(super) fn metrics(&mut self, metrics: &IndexMap<String, PythonFunction>) {
        for (name, metric) in metrics {
            let key = Key::top("metrics").join(name);
            if name.trim().is_empty() || name.contains('.') {
                self.collector
                    .refuse(&key, "a metric's name cannot be blank or hold `.`, which sets off its named values");
            }
            self.function(&key, &metric.function);
        }
    }

    fn python_file(&mut self, key: &Key, file: &str) {
        self.literal(key, Some(&file.into()));
        if file.split('/').any(|part| part == "..") {
            self.collector.refuse(key, "this must be in the eval's folder, and be written without `..`");
        }
    }
}
