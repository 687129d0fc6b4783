# Runs as a service. runuser opens a session through PAM and logind, as sshd does.
runuser --login user --whitelist-environment EVERY_CASE --command '
    (
        . /project/tests/system/debian/environment.sh
        $pytest -m cgroup_v2 $marked \
            system/debian/login_checks.py system/debian/apparmor_checks.py
    )
    if [ "$EVERY_CASE" ]; then
        venv/bin/python -m sandroom verify --wall container --samples 1 && echo Verified.
    fi' | cat

is_there() { compgen -G "/sys/fs/cgroup/user.slice/user-1000.slice/$1" >/dev/null; }
for _ in $(seq 300); do
    if ! is_there 'session-*.scope' && ! is_there 'user@*/app.slice/sandroom-*'; then
        echo The session and the scope have ended.
        break
    fi
    sleep 0.2
done
stty sane <&1 # which waits until the console has sent all
