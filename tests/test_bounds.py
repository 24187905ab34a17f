"""The lower bounds in pyproject.toml. scripts/test_lowest.sh runs other tests on exactly those versions."""

import tomllib

import pytest
from conftest import REPO
from packaging.requirements import Requirement

PROJECT = tomllib.loads((REPO / "pyproject.toml").read_text(encoding="utf-8"))["project"]
BOUNDS = {each.name.lower(): each.specifier for each in map(Requirement, PROJECT["dependencies"])}


def test_each_dependency_has_a_lower_bound_that_admits_its_pinned_version():
    lines = (REPO / "requirements.txt").read_text(encoding="utf-8").splitlines()
    pins = {Requirement(line).name.lower(): line.partition("==")[2] for line in lines if "==" in line}
    for name, bounds in BOUNDS.items():
        assert ">=" in {bound.operator for bound in bounds}, name
        assert pins[name] in bounds, name


@pytest.mark.parametrize(
    ("name", "version"),
    [
        ("sentencex", "1.0.13"),  # splits inside words
        ("sentencex", "1.0.26"),  # still does in some texts
        ("filelock", "3.13.4"),  # has no FileLock(blocking=False)
    ],
)
def test_versions_with_known_faults_are_excluded(name, version):
    assert version not in BOUNDS[name]
