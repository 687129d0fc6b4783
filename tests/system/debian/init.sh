# The guest's first process. Root's tests run with no systemd, as in a container. Then Debian boots.
export PATH=/usr/sbin:/usr/bin HOME=/root
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mount -t tmpfs -o mode=755 tmpfs /run
mkdir /dev/shm && mount -t tmpfs tmpfs /dev/shm
mount -t cgroup2 cgroup2 /sys/fs/cgroup
echo "EVERY_CASE=${EVERY_CASE:-}" >/run/checks
echo +memory +cpu +pids >/sys/fs/cgroup/cgroup.subtree_control
mkdir /sys/fs/cgroup/unit
(
    . /project/tests/system/debian/environment.sh
    echo 0 >/sys/fs/cgroup/unit/cgroup.procs
    # The tests that are left out use the cgroup's files in the same way on any account.
    $pytest -m 'cgroup_v2(as_root=True)' $marked | cat
)
exec /sbin/init
