#!/usr/bin/env bash
# The agent's shell. Edit it as you like: it runs inside the sandbox, once for each call.
# The arguments come as JSON on standard input, and each plain one also as EVALQ_ARG_<name>.
exec bash --login -c "${EVALQ_ARG_cmd:?the command is empty, too long, or holds a NUL}" </dev/null
