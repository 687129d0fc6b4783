import shutil

from support.extras import WithExtras
from support.images import debian_program, host_files, tar


def test_commands_and_the_swe_bench_runner(tmp_path):
    (tmp_path / "docker-registry").symlink_to(
        debian_program("docker-registry", "bin/docker-registry")
    )
    programs = ["/bin/sh", "/bin/bash", *map(shutil.which, ("cat", "mv", "sleep"))]
    (tmp_path / "system.tar").write_bytes(tar(*host_files(*programs)))
    assert len(WithExtras(tmp_path).passed("minisweagent_checks.py")) == 4
