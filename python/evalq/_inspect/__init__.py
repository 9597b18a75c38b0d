"""Runs Inspect tasks in the real `inspect_ai`, with evalq's models and sandboxes in place of its own."""
