# Runs like install.sh, once the checkout is in. It fills the caches that are only files: bytecode,
# and each account's default root, in which pip and IPython are compiled.
python3 -m compileall -q -x /_guest/ /home/user/venv/lib/*/site-packages/sandroom
chown -R user: /home/user /project
for account in root user; do
    runuser -u $account -- bash -ec '
        . /project/tests/system/debian/environment.sh
        SANDROOM_HOME=$TEST_CACHES /home/user/venv/bin/python -m sandroom wrap --project "$(mktemp -d)" --sudo -- true
        $pytest --collect-only $marked system/debian/*_checks.py'
done

cat >/etc/systemd/system/checks.service <<END
[Unit]
Wants=systemd-logind.service
After=systemd-logind.service systemd-user-sessions.service apparmor.service
SuccessAction=reboot-immediate
FailureAction=reboot-immediate
[Service]
ExecStart=/bin/bash -e /project/tests/system/debian/login.sh
EnvironmentFile=/run/checks
StandardOutput=tty
[Install]
WantedBy=multi-user.target
END
systemctl enable checks.service
