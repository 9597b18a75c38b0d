#!/bin/sh
# One named value for each kind of thing that a snapshot keeps.
holds() { test "$@" && echo true || echo false; }
cat <<END
{"link": $(holds "$(readlink link)" = sum), "mode": $(holds "$(stat -c %a sum)" = 750), "folder": $(holds -d empty),
 "deleted": $(holds ! -e stale.txt), "asset": $(holds -s notes/first.txt)}
END
