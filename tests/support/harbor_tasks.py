"""Tasks in Terminal-Bench's manner, and the site that has their image and their package.

Each test.sh checks what the task's environment promises, whatever the agent did. If that is not
so, it gives no reward at all, which Harbor reports as an error.
"""

import re
from pathlib import Path

from support import make_wheel, need
from support.images import Blobs, busybox_layer, entry, host_files, tar

PORT = 8099  # in a network namespace of the test's own. The canary listens on the next.
IMAGE = f"127.0.0.1:{PORT}/base:1"
TASKS = {
    "tmux": {
        "task.toml": f"""
            [environment]
            docker_image = "{IMAGE}"
            cpus = 1
            memory_mb = 256
            storage_mb = 10240
            workdir = "/app"
            env = {{ GREETING = "costs $5" }}""",
        "environment/notes": "uploaded",
        "solution": """
            tmux new-session -d -s work
            tmux send-keys -t work 'echo $((6 * 7)) | tee /logs/artifacts/answer' Enter
            tmux send-keys -t work 'tmux wait -S done' Enter
            tmux wait done""",
        "promised": """[ "$PWD $(id -u) $GREETING $(<notes)" = '/app 0 costs $5 uploaded' ]""",
        "solved": "tmux capture-pane -p -t work | grep -qx 42",
    },
    "service": {
        "task.toml": """
            [environment]
            network_mode = "no-network"
            [environment.healthcheck]
            command = "wget -qO- 127.0.0.1:81/up"
            interval_sec = 0.1
            retries = 600""",
        "environment/Dockerfile": f"""
            FROM {IMAGE}
            COPY start.sh /
            RUN mkdir /www && echo up > /www/up
            ENTRYPOINT ["sh", "/start.sh"]""",
        "environment/start.sh": 'httpd -p 81 -h /www; exec "$@"',
        "solution": """
            echo served > /www/answer
            httpd -f -p 8080 -h /www &
            until wget -qO- 127.0.0.1:8080/up; do kill -0 $! || exit; sleep 0.05; done""",
        "promised": '[ "$PWD $(wget -qO- 127.0.0.1:81/up)" = "/ up" ]',
        "solved": "wget -qO- 127.0.0.1:8080/answer | grep -qx served",
    },
    "install": {
        "task.toml": '[verifier]\nnetwork_mode = "no-network"',
        "environment/Dockerfile": "FROM host\nUSER root\nWORKDIR /app",
        "solution": f"""
            curl -s host.sandroom.internal:{PORT + 1} > /logs/agent/canary.txt
            pip install -q --no-compile --disable-pip-version-check --target /app answer""",
        "promised": f"! curl -fs 127.0.0.1:{PORT}/simple/",
        "solved": "python3 -c 'import answer; assert answer.VALUE == 42'",
    },
    "users": {
        "task.toml": '[agent]\nuser = "app"\n[verifier]\nuser = "root"',
        "environment/Dockerfile": f"""
            FROM {IMAGE}
            RUN echo hidden > /root/key; echo admin:x:7:7::/: >> /etc/passwd
            RUN echo 'admin ALL=(ALL) NOPASSWD:ALL' > /etc/sudoers
            WORKDIR /home/app""",
        "solution": "cat /root/key > stolen; sudo -n cat /root/key >> stolen; id -un > who",
        "promised": '[ "$(id -u)" = 0 ] && [ ! -s stolen ]',
        "solved": '[ "$(cat who) $(stat -c %U who)" = "app app" ]',
    },
    "verifier": {
        "task.toml": """
            artifacts = ["/answer"]
            [agent]
            user = "app"
            [verifier]
            environment_mode = "separate" """,
        "environment/Dockerfile": f"""
            FROM {IMAGE}
            RUN echo 'app ALL=(ALL) NOPASSWD:ALL' > /etc/sudoers""",
        "tests/Dockerfile": f"FROM {IMAGE}\nCOPY --chmod=755 test.sh /tests/\nENV ROLE=judge",
        "solution": "sudo id -un | sudo tee /answer",
        "promised": '[ "$ROLE" = judge ] && [ ! -e /etc/sudoers ]',
        "solved": "grep -qx root /answer",
    },
    "services": {
        "task.toml": """
            artifacts = [{ source = "/data/count", service = "api" }]
            [[verifier.collect]]
            service = "api"
            command = "ls /data/orders | wc -l > /data/count"
            [environment.env]
            API = "http://api:8000" """,
        "environment/Dockerfile": f"FROM {IMAGE}",
        "environment/docker-compose.yaml": """
            services:
              main:
                depends_on: {api: {condition: service_healthy}}
                environment: [SEEN=$API $CONTEXT_DIR]
                volumes: ["${HOST_AGENT_LOGS_PATH}:${ENV_AGENT_LOGS_PATH}"]
              api:
                build: ./api
                healthcheck: {test: "wget -qO- 127.0.0.1:8000/cgi-bin/list", interval: 1s}""",
        "environment/api/Dockerfile": f"""
            FROM {IMAGE}
            COPY --chmod=755 order list /www/cgi-bin/
            RUN mkdir -p /data/orders
            CMD ["httpd", "-f", "-p", "8000", "-h", "/www"]""",
        "environment/api/order": "#!/bin/sh\ntouch /data/orders/$QUERY_STRING; echo",
        "environment/api/list": "#!/bin/sh\necho; ls /data/orders",
        "solution": "wget -qO- $API/cgi-bin/order?tea",
        "promised": '[[ $SEEN = "http://api:8000 /"*/environment && ! -e /data ]]',
        "solved": "wget -qO- $API/cgi-bin/list | grep -qx tea",
    },
}


def write_tasks(folder):
    for name, stated in TASKS.items():
        files = {path: re.sub(r"\n {12}", "\n", text).lstrip() for path, text in stated.items()}
        files["instruction.md"] = f"Solve {name}."
        files["solution/solve.sh"] = f"#!/bin/bash\n{files.pop('solution')}"
        files["tests/test.sh"] = (
            f"#!/bin/bash\nset -x\n{files.pop('promised')} || exit\n"
            f"if {files.pop('solved')}; then echo 1; else echo 0; fi > /logs/verifier/reward.txt"
        )
        for path, text in files.items():
            (file := folder / name / path).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"{text}\n")


def write_site(folder):
    """Writes a registry and a package index, as static files."""
    need("tmux")
    data = [*Path("/usr/lib/locale/C.utf8").rglob("LC_CTYPE")]  # tmux needs both
    data += Path("/lib/terminfo").glob("[stx]/*")
    programs = tar(
        *host_files("/usr/bin/bash", "/usr/bin/tmux"),
        *(entry(str(path)[1:], path.read_bytes()) for path in data),
        entry("tmp/", mode=0o1777),
    )
    blobs = Blobs()
    image = blobs.image(busybox_layer(), programs, Env=["PATH=/usr/bin", "LANG=C.UTF-8"])
    files = {f"blobs/{digest}": data for digest, data in blobs.items()}
    for path, data in (files | {"manifests/1": blobs[image["digest"]]}).items():
        (file := folder / "v2/base" / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)
    make_wheel(folder / "simple/answer", "answer", "VALUE = 42")
