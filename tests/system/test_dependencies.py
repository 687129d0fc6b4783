"""Sandroom installs beside the frameworks, and works on the lowest versions that it allows."""

import os
import sys
from xml.etree import ElementTree

import pytest
from msgspec.structs import replace
from packaging.requirements import Requirement
from packaging.version import Version
from support import PROJECT, cli, must
from support.extras import PYPROJECT, uv
from support.lowest import lowest_environment

import sandroom
from sandroom.api.settings import Settings

# The frameworks of a group resolve together. verifiers pins an mcp that some of the others refuse.
FRAMEWORKS = ("harbor openai-agents mini-swe-agent inspect-ai deepagents", "verifiers")
REQUIRED = [
    *map(Requirement, PYPROJECT["dependencies"] + PYPROJECT["optional-dependencies"]["cluster"])
]
# For each dependency, quick tests that reach it.
REACHED_BY = {
    "click": [
        "system/test_dependencies.py::test_every_command_loads",
        "integration/test_cli.py::test_exec_passes_on_streams_and_the_exit_code",
        "integration/test_cli.py::test_run_takes_files_in_and_saves_what_changed",
    ],
    "cryptography": [
        "conformance/test_secrets.py::test_the_value_goes_only_into_headers_for_its_hosts"
    ],
    "h11": ["integration/test_server_rest.py::test_what_is_not_http_gets_a_typed_error"],
    "httpcore2": [
        "integration/test_image_registry.py::test_a_redirect_is_followed_without_the_login"
    ],
    "httpx2": ["integration/test_image_registry.py::test_a_redirect_is_followed_without_the_login"],
    "mcp": [
        "integration/test_mcp.py::test_over_http",
        "integration/test_mcp.py::test_over_http_a_client_cancels_by_hanging_up",
        "integration/test_mcp.py::test_on_stdio_with_no_flags",
        "integration/test_mcp_tools.py::test_a_command_lives_as_long_as_its_block",
    ],
    "msgspec": [
        "system/test_dependencies.py::test_a_changed_spec_is_validated_again",
        "integration/test_server_rest.py::test_bad_bodies",
    ],
    "packaging": ["unit/test_script_files.py::test_metadata_gives_packages_and_a_version"],
    "pip": ["integration/test_pip_settings.py::test_the_users_file_overrides_the_systems"],
    "platformdirs": ["system/test_dependencies.py::test_the_default_home"],
    "prometheus-client": ["integration/test_server_tenants.py::test_usage_costs_and_metrics"],
    "py-rattler": ["integration/test_image_steps.py::test_conda_adds_to_what_is_there"],
    "python-multipart": ["integration/test_e2b_inside.py::test_files"],
    "python-socks": ["integration/test_company_networks.py::test_the_remote_client_through_socks"],
    "pyyaml": [
        "unit/test_compose_reader.py::test_one_error_names_every_key_with_its_file_and_line"
    ],
    "starlette": [
        "integration/test_server_rest.py::test_files_are_streamed_raw",
        "integration/test_server_rest.py::test_host_and_origin_are_checked",
    ],
    "uv": [
        "conformance/test_packages.py::test_a_layer_is_built_once_compiled_and_private_to_each_room"
    ],
    "uvicorn": [
        "unit/test_listener.py::test_a_long_request_is_not_cut_but_the_silence_after_it_is",
        "integration/test_server_rpc.py::test_a_reader_that_stalls_is_sent_no_more",
    ],
    "wasmtime": [
        "integration/test_isolate_snapshots.py::test_copies_keep_everything_and_then_diverge",
        "unit/test_libwasmtime.py::test_functions_have_the_same_signatures",
        "unit/test_libwasmtime.py::test_structs_have_the_same_layout",
    ],
    "websockets": [
        "integration/test_server_rpc.py::test_streaming_and_a_terminal",
        "integration/test_server_rpc.py::test_bad_clients_get_clear_errors",
        "integration/test_server_rpc.py::test_a_redirect_does_not_take_the_token_elsewhere",
        "integration/test_server_operation.py::"
        "test_a_preview_passes_on_the_bytes_of_a_websockets_headers",
    ],
    "zstandard": ["integration/test_images.py::test_each_form_of_an_image_gives_the_same_id"],
    "boto3": ["system/test_bucket.py::test_a_refusal_names_its_cause_and_saves_nothing"],
    "psycopg": ["integration/test_store.py::test_silence_is_an_error_and_a_slow_statement_is_not"],
    "psycopg-pool": ["integration/test_store.py::test_a_restart_of_the_server_goes_unnoticed"],
}


@pytest.mark.parametrize("group", FRAMEWORKS)
def test_sandroom_resolves_beside(group):
    lines = (PROJECT / "constraints.txt").read_text().splitlines()
    pins = [line for line in lines if line.partition("==")[0] in group.split()]
    assert len(pins) == len(group.split())
    options = ["--extra=cluster", "--python-version=3.12", "--no-annotate", "--no-header"]
    wanted = "\n".join(pins)
    resolved = uv("pip", "compile", "pyproject.toml", "-", *options, input=wanted, cwd=PROJECT)
    assert set(pins) <= set(resolved.split()) and "wasmtime==" in resolved


@pytest.mark.timeout(1200)
def test_the_lowest_versions_work(tmp_path):
    assert set(REACHED_BY) == {each.name for each in REQUIRED}
    python = lowest_environment(tmp_path / "venv")
    show = "import importlib.metadata as m, sys; print(*map(m.version, sys.argv[1:]))"
    found = must(python, "-c", show, *(each.name for each in REQUIRED)).split()
    for each, version in zip(REQUIRED, found, strict=True):
        (floor,) = (bound.version for bound in each.specifier if bound.operator == ">=")
        if sys.version_info < (3, 12):  # a later Python has no wheels of some old versions
            assert Version(version) == Version(floor), f"{each} cannot be installed at its lowest"

    tests = [f"tests/{test}" for tests in REACHED_BY.values() for test in tests]
    # The other plugins are those of this environment's versions.
    options = ["--disable-plugin-autoload", "-p", "timeout", "-p", "no:cacheprovider", "--tb=short"]
    options += ["--junitxml", tmp_path / "report.xml", "--basetemp", tmp_path / "inner"]
    env = os.environ | {"BACKENDS": "container"}
    must(python, "-m", "pytest", *tests, *options, cwd=PROJECT, env=env, timeout=None)
    cases = ElementTree.parse(tmp_path / "report.xml").iter("testcase")
    passed = {case.get("name").partition("[")[0] for case in cases if case.find("skipped") is None}
    assert passed == {test.rpartition("::")[2] for test in tests}


def test_a_changed_spec_is_validated_again():
    with pytest.raises(sandroom.InvalidRequestError):
        replace(sandroom.Limits(), memory="much")


def test_the_default_home(monkeypatch, tmp_path):
    monkeypatch.delenv("SANDROOM_HOME")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    assert Settings.from_environment().home == str(tmp_path / "sandroom")


def test_every_command_loads():
    """The help imports each, with its options, which an older click might not know."""
    done = cli("--help")
    assert done.returncode == 0 and "serve" in done.stdout, done.stderr
