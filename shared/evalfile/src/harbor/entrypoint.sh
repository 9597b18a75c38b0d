# shellcheck shell=sh
# Starts the image's entrypoint as Harbor does, with an idle command. Waits until it reaches that command, or for 10 s.
if [ -n "${EVALQ_ENTRYPOINT:-}" ]; then
    log=/logs/agent/entrypoint.log reached=/logs/agent/entrypoint.done tries=0
    eval "exec $EVALQ_ENTRYPOINT sh -c 'touch $reached; exec sleep infinity'" >$log 2>&1 &
    while [ ! -e $reached ] && [ $((tries += 1)) -le 100 ]; do
        kill -0 $! 2>/dev/null || { echo "the image's ENTRYPOINT stopped:"; cat $log; exit 1; }
        sleep 0.1
    done
fi
