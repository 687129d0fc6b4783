# Runs on the host's kernel, with Debian 13's minimal system as its root, and makes a machine of it.
export DEBIAN_FRONTEND=noninteractive
printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
chmod +x /usr/sbin/policy-rc.d
printf 'path-exclude=/usr/share/%s/*\n' doc man locale >/etc/dpkg/dpkg.cfg.d/small
apt-get -qq -o Acquire::Languages=none update
apt-get -qq install --no-install-recommends systemd-sysv libpam-systemd dbus dbus-user-session kmod \
    passwd apparmor apparmor-profiles bubblewrap uidmap python3 sudo git
apt-get clean
rm -r /var/lib/apt/lists/* /etc/resolv.conf
depmod "$(ls /usr/lib/modules)"

useradd --create-home --uid 1000 user # which gives it a range of ids
echo 'user ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
echo guest >/etc/hostname
echo '127.0.0.1 localhost guest' >/etc/hosts
echo '/dev/nvme0n1 / ext4 noatime 0 0' >/etc/fstab

# The other profiles are for programs that are not installed, and each would be compiled at boot.
find /etc/apparmor.d -maxdepth 1 -type f ! -name unprivileged_userns ! -name unix-chkpwd -delete
systemctl mask getty.target timers.target ldconfig.service systemd-journal-catalog-update.service \
    systemd-sysusers.service systemd-firstboot.service e2scrub_reap.service systemd-binfmt.service \
    systemd-pstore.service systemd-random-seed.service sys-kernel-{debug,tracing,config}.mount \
    dev-hugepages.mount sys-fs-fuse-connections.mount modprobe@.service
systemd-machine-id-setup

python3 -m venv --without-pip /home/user/venv
python3 -m compileall -q -x '/(pip|mcp\w*|pydantic|lexers)/' /home/user/venv
