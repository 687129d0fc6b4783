"""Sandroom reads the host's pip settings as `pip install` would."""

import os

import pytest

from sandroom.network.tool_settings import find_pip_registries

# With `quiet` or `user`, a plain `pip config list` shows none of this.
CONFIG = """
[global]
quiet = 2
user = true
log = {log}
index-url = https://global.example/simple
extra-index-url =
    https://one.example/simple
    http://two.example/simple
find-links = https://global.example/links
[install]
pypi-url = https://bot:canary@install.example/simple
[download]
index-url = https://download.example/simple
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith("PIP_"):
            monkeypatch.delenv(name)
    path = tmp_path / "pip.conf"
    path.write_text(CONFIG.format(log=tmp_path / "log"))
    monkeypatch.setenv("PIP_CONFIG_FILE", str(path))
    return path


def test_variables_override_the_install_section_which_overrides_the_global(config, monkeypatch):
    monkeypatch.setenv("PIP_FIND_LINKS", "https://variable.example/links")
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", "")  # pip ignores an empty value
    found = find_pip_registries()
    hosts = [rule.host for rule in found.rules]
    assert hosts == ["install.example", "one.example", "two.example", "variable.example"]
    assert found.env["PIP_TRUSTED_HOST"] == "two.example" and not found.is_pip_default
    assert [secret.value for secret in found.secrets.values()] == ["canary"]
    assert not config.with_name("log").exists()


def test_the_users_file_overrides_the_systems(config, tmp_path, monkeypatch):
    monkeypatch.delenv("PIP_CONFIG_FILE")
    for variable, name in (("XDG_CONFIG_HOME", "personal"), ("XDG_CONFIG_DIRS", "system")):
        (tmp_path / name / "pip").mkdir(parents=True)
        (tmp_path / name / "pip/pip.conf").write_text(
            f"[install]\nindex-url=https://{name}.example"
        )
        monkeypatch.setenv(variable, str(tmp_path / name))
    assert find_pip_registries().pip_indexes[0] == "https://personal.example"


def test_no_index_leaves_only_the_links(config, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "Yes")
    assert [rule.host for rule in find_pip_registries().rules] == ["global.example"]


def test_the_default_index_comes_with_the_host_of_its_files(config, monkeypatch):
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    found = find_pip_registries()
    assert found.is_pip_default and len({rule.host for rule in found.rules}) == 2
