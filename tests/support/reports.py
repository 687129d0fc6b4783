"""Made-up parts of the reports that `sandroom verify` writes, and a way to judge them."""

import json

import msgspec
import pytest
from click.testing import CliRunner

from sandroom.cli.commands.fit import fit
from sandroom.verify.report import REQUIREMENTS, Check, Report, Requirement, WallReport
from support import PROJECT

SAMPLE = PROJECT / "tests/formats/evidence-v1.toml"
VERIFIED = dict.fromkeys(REQUIREMENTS, Requirement(evidence="verified"))


def check(status, **fields):
    usual = {"id": "files.canary", "fixture": "files", "promise": "Canaries stay out of reach."}
    usual |= {"requirement": "isolation", "reason": "It was read.", "control": "A mount works."}
    return Check(status=status, **usual | fields)


def wall(*checks, requirements=VERIFIED, **fields):
    """It claims to fit, whatever its checks say."""
    return WallReport(
        decision="fit", coverage=1, requirements=requirements, checks=list(checks), **fields
    )


def report_text(**walls):
    return msgspec.json.encode(Report(created=1.8e9, walls=walls or {"container": wall()})).decode()


@pytest.fixture
def run_fit(tmp_path):
    def run(text, *flags):
        (tmp_path / "file").write_bytes(text.encode() if isinstance(text, str) else text)
        done = CliRunner().invoke(fit, [str(tmp_path / "file"), *flags], standalone_mode=False)
        if done.exception:
            raise done.exception
        return done.return_value, json.loads(done.output) if "--json" in flags else done.output

    return run
