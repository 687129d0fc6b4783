# Runs under systemd, and starts the tests in a session's scope, as logind does for an SSH login.
. /units/environment
cd /tmp
systemd-run --quiet --scope --unit session-1 --slice user-1000.slice \
    setpriv --reuid 1000 --regid 1000 --clear-groups \
    $PYTEST -m cgroup_v2 $FILES /project/tests/system/systemd/login_checks.py

cd /sys/fs/cgroup/user.slice/user-1000.slice
for _ in $(seq 60); do
    if ! compgen -G session-1.scope && ! compgen -G 'user@1000.service/app.slice/sandroom-*'; then
        echo The session and the scope have ended.
        exit
    fi
    sleep 1
done
exit 1
