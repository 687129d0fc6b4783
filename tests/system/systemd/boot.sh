# Runs in the VM of test_cgroup_v2.py, as its root. First root's tests run, with no systemd. Then
# systemd boots with the few units that a user manager needs, and runs login.sh.
mkdir -p /sys/fs/cgroup /stand-in/pip
touch /stand-in/pip/__init__.py # pip is slow to compile
grep -qw cgroup /proc/mounts && exit 1
mount -t cgroup2 none /sys/fs/cgroup
mount -t tmpfs none /tmp
cd /sys/fs/cgroup
echo +memory +cpu +pids >cgroup.subtree_control
mkdir unit
cd /tmp
export PYTEST="/usr/bin/python3 -m pytest -q -p no:cacheprovider -p pytest_timeout --tb=short"
# The tests that are left out use the cgroup's files in the same way on any account.
(echo 0 >/sys/fs/cgroup/unit/cgroup.procs && exec $PYTEST -m 'cgroup_v2(as_root=True)' $FILES)

mkdir -p /units/user /run
export -p >/units/environment
echo 'messagebus:x:100:100::/:/bin/false' >>/etc/passwd
echo 0123456789abcdef0123456789abcdef >/etc/machine-id

unit() {
    local name=$1
    shift
    printf '%s\n' '[Unit]' DefaultDependencies=no "$@" >"/units/$name"
}
service() {
    unit "$1" "Wants=$2" "After=$2" '[Service]' StandardOutput=append:/tmp/log TimeoutStartSec=1200 "${@:3}"
}
bus='/usr/bin/dbus-daemon --address=systemd: --nofork --nopidfile --nosyslog'
unit dbus.socket '[Socket]' ListenStream=/run/dbus/system_bus_socket
service dbus.service dbus.socket Type=notify "ExecStart=$bus --system"
unit user/dbus.socket '[Socket]' ListenStream=%t/bus
service user/dbus.service dbus.socket Type=notify "ExecStart=$bus --session"
unit user/default.target Requires=dbus.service After=dbus.service
# As systemd ships it, without PAM.
service user@1000.service dbus.service Type=notify User=1000 \
    Slice=user-1000.slice 'Delegate=pids memory cpu' 'ExecStart=/lib/systemd/systemd --user' \
    'Environment=XDG_RUNTIME_DIR=/run/user/1000 SYSTEMD_UNIT_PATH=/units/user' \
    'Environment=SYSTEMD_GENERATOR_PATH=/absent SYSTEMD_ENVIRONMENT_GENERATOR_PATH=/absent'
service login.service user@1000.service Type=oneshot \
    'ExecStart=/bin/bash -e /project/tests/system/systemd/login.sh' 'ExecStopPost=/bin/touch /tmp/ended'
mount -t tmpfs none /run
install -d -o 1000 -g 1000 /run/user/1000
install -m 666 /dev/null /tmp/log

env -i container=other SYSTEMD_UNIT_PATH=/units SYSTEMD_GENERATOR_PATH=/absent \
    unshare --pid --fork --mount-proc --kill-child /lib/systemd/systemd --unit=login.service &
until [ -e /tmp/ended ] || ! kill -0 $!; do sleep 1; done
cat /tmp/log
kill -KILL $!
