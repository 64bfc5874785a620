"""Builds and installs the package as users do, and runs it away from the checkout.

The dependencies are those already installed, so only the build backend has to be downloaded.
"""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PIP_INSTALL = (sys.executable, "-m", "pip", "install", "--disable-pip-version-check", "--target")
COMPILE_AND_RUN = """
import sys
import numpy as np
import stridewise as sw

g = sw.Graph()
x = g.input("x", (8, 8), "f32")
g.output("y", g.matmul(x, g.transpose(x)))
value = np.arange(64, dtype="f").reshape(8, 8)
program = sw.compile(g, target="gfx942")
np.testing.assert_array_equal(program.run({"x": value}, device="sim")["y"], value @ value.T)
print(*(module.__file__ for name, module in sys.modules.items() if name.startswith("stridewise")), sep="\\n")
"""


def run(*command, cwd, path=None):
    environment = os.environ | ({"PYTHONPATH": str(path)} if path else {})
    finished = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backend")
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"]
    if subprocess.run([*PIP_INSTALL, folder, "--retries=0", *needed], capture_output=True).returncode:
        pytest.skip(f"building needs {', '.join(needed)}, which pip cannot download")
    return folder


@pytest.fixture
def source(tmp_path):
    """A copy, since building leaves files behind and would pick up those of an earlier build."""
    litter = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=litter)


def install_and_use(requirement, source, backend):
    site = source.parent / "site"
    run(*PIP_INSTALL, site, "--no-deps", "--no-build-isolation", requirement, cwd=source.parent, path=backend)
    shutil.rmtree(source)
    imported = run(sys.executable, "-c", COMPILE_AND_RUN, cwd=site.parent, path=site).splitlines()
    assert imported and all(Path(file).is_relative_to(site) for file in imported)
    assert "gfx942" in run(site / "bin" / "stridewise", "targets", cwd=site.parent, path=site)
    assert "--fuse-layernorm" in run(site / "bin" / "stridewise-opt", "--help", cwd=site.parent, path=site)


def package_files(source):
    """By their names in a wheel. dialects/ and passes/ are reached through symbolic links."""
    walk = os.walk(source / "python" / "stridewise", followlinks=True)
    return {
        str(Path(folder, name).relative_to(source / "python")) for folder, _, names in walk for name in names
    }


@pytest.mark.parametrize("flags", [["--wheel"], []], ids=["from the source", "from the sdist"])
def test_a_wheel_is_complete_and_works(source, backend, tmp_path, flags):
    expected = package_files(source)
    run(
        sys.executable,
        "-m",
        "build",
        "--no-isolation",
        "--outdir",
        tmp_path,
        *flags,
        cwd=source,
        path=backend,
    )
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert held == expected
    for name in ("dialects/sw.irdl.mlir", "passes/pipeline.py", "simulator/native/launch.c"):
        assert f"stridewise/{name}" in held
    install_and_use(wheel, source, backend)


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_installing_from_a_git_url(source, backend):
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for words in ("init", "add .", "commit -m source"):
        run(*git, *words.split(), cwd=source)
    install_and_use(f"git+{source.as_uri()}", source, backend)


def test_the_slim_project_is_the_same_package_with_fewer_dependencies(source, backend):
    full, slim = (tomllib.loads((ROOT / folder / "pyproject.toml").read_text()) for folder in (".", "slim"))
    needed, extras = (slim["project"].pop(key) for key in ("dependencies", "optional-dependencies"))
    assert [each.partition(">")[0] for each in needed] == ["numpy", "ml_dtypes", "hip-python"]
    assert set(needed) < set(full["project"]["dependencies"])
    for ours, theirs in (
        (slim["project"], full["project"]),
        (extras, full["project"]["optional-dependencies"]),
    ):
        assert ours == {key: theirs[key] for key in ours}
    expected, site = package_files(source), source.parent / "site"
    run(
        *PIP_INSTALL,
        site,
        "--no-deps",
        "--no-build-isolation",
        "--no-compile",
        "./slim",
        cwd=source,
        path=backend,
    )
    assert {str(x.relative_to(site)) for x in (site / "stridewise").rglob("*") if x.is_file()} == expected
