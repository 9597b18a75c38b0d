# shellcheck shell=sh
# Starts what Docker would have run in the main container, unless that only keeps the container alive.
case "${entrypoint-}:${command-}" in
    : | ":tail -f /dev/null" | ":sleep infinity" | ":sh -c 'sleep infinity'" | ":sh -c 'tail -f /dev/null'") ;;
    *) eval "exec $entrypoint $command" >/dev/null 2>&1 </dev/null & ;;
esac
