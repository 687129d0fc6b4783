"""The contenders of the row for Harbor. They need the `harbor` extra, and so Python 3.12."""

import asyncio
import os
import tempfile
from pathlib import Path

from sandroom import Image
from sandroom.verify.bench.rows.work import Work, expect

_ENVIRONMENT = "sandroom.integrations.harbor:RoomEnvironment"
_DOCKERFILE = "FROM host\nUSER root\nWORKDIR /app\nCOPY notes.txt .\nRUN date > built\n"


def _trials(*, is_prebuilt: bool) -> Work:
    """Each makes, starts and stops an environment, for a task with Terminal-Bench's resources."""
    from harbor.environments.factory import EnvironmentFactory
    from harbor.models.task.config import EnvironmentConfig
    from harbor.models.trial.paths import TrialPaths

    name = f"benchmark-{os.urandom(4).hex()}"
    with tempfile.TemporaryDirectory() as temporary, asyncio.Runner() as runner:
        folder = Path(temporary)
        (folder / "Dockerfile").write_text(_DOCKERFILE)
        (folder / "notes.txt").write_text("A file of the task.\n")
        image = name if is_prebuilt else None
        config = EnvironmentConfig(docker_image=image, cpus=1, memory_mb=2048, storage_mb=10240)

        async def trial() -> None:
            environment = EnvironmentFactory.create_environment_from_import_path(
                _ENVIRONMENT, folder, "task", "trial", TrialPaths(folder), config
            )
            await environment.start(force_build=False)  # which runs a command
            expect(environment.services["main"].enforced.disk == 10 << 30)
            await environment.stop(delete=True)

        Image.from_dockerfile(folder).build(name)
        try:
            yield lambda: runner.run(trial())
        finally:
            Image.remove(name)


def harbor_trial() -> Work:
    yield from _trials(is_prebuilt=True)


def harbor_trial_from_dockerfile() -> Work:
    yield from _trials(is_prebuilt=False)


def harbor_trial_without_pool() -> Work:
    os.environ["SANDROOM_POOL"] = "0"
    yield from harbor_trial()
