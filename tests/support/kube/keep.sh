#!/bin/sh
# keep.sh USER_NAMESPACE SCRIPT CGROUP...
# Runs the script in new namespaces, and then removes the cgroups, even if pytest is gone by then.
users=$1 script=$2
shift 2
(
    for folder; do echo 0 >"$folder/cgroup.procs" || exit; done
    exec nsenter --user="$users" \
        unshare --net --mount --pid --uts --ipc --kill-child --mount-proc sh -c "$script"
)
for _ in $(seq 100); do
    find "$@" -depth -type d -delete 2>/dev/null
    ls -d "$@" 2>/dev/null | grep -q . || exit 0
    sleep 0.1
done
exit 1
