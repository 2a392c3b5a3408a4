"""Installation from a wheel or a git URL, outside the checkout, and the lock file."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from packaging.version import Version

ROOT = Path(__file__).parents[1]
PACKAGE_DIRECTORIES = {"bench": "bench", "attacks": "bench/attacks", "targets": "bench/targets"}


def run_process(*command):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment)
    assert process.returncode == 0, process.stderr
    return process.stdout


def read_locked_packages():
    return {package["name"]: package for package in tomllib.loads((ROOT / "uv.lock").read_text())["package"]}


def test_lock_file_names_only_public_pypi():
    packages = read_locked_packages()
    assert packages.pop("bench")["source"] == {"editable": "."}
    for package in packages.values():
        assert package["source"] == {"registry": "https://pypi.org/simple"}
        files = [*package.get("wheels", []), *filter(None, [package.get("sdist")])]
        assert {urlsplit(file["url"]).netloc for file in files} == {"files.pythonhosted.org"}
        assert all(file["hash"].startswith("sha256:") for file in files)


def test_lock_file_overrides_the_requests_pin_of_torchattacks():
    packages = read_locked_packages()
    assert packages["torchattacks"]["version"] == "3.5.1"
    assert Version(packages["requests"]["version"]) >= Version("2.34.2")


def test_ci_runs_the_readme_test_command():
    (test_command,) = re.findall(r"^    (.*pytest)$", (ROOT / "README.md").read_text(encoding="utf-8"), re.M)
    assert test_command in (ROOT / ".ci/run").read_text().splitlines()


@pytest.mark.parametrize("install_source", ["wheel", "git"])
def test_installed_package_runs_beside_a_user_file_named_attacks(tmp_path, data, install_source):
    source = tmp_path / "source"
    for directory in PACKAGE_DIRECTORIES:
        shutil.copytree(ROOT / directory, source / directory, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)

    # A new environment that shares the libraries of this one, but not its editable install of bench.
    venv.create(tmp_path / "env")
    paths = sysconfig.get_paths(vars={"base": str(tmp_path / "env")})
    site, scripts = Path(paths["purelib"]), Path(paths["scripts"])
    (site / "libraries.pth").write_text(str(Path(pytest.__file__).parents[1]))
    if install_source == "wheel":
        run_process(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", source)
        (package,) = Path().glob("bench-*.whl")
    else:
        git = "git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        run_process(*git, "init")
        run_process(*git, "add", ".")
        run_process(*git, "commit", "--no-gpg-sign", "--message", "Test")
        package = f"git+{source.as_uri()}"
    run_process(
        scripts / "python", "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed", package
    )

    for directory, installed in PACKAGE_DIRECTORIES.items():
        files = [path.relative_to(source / directory) for path in (source / directory).rglob("*") if path.is_file()]
        assert [path for path in files if not (site / installed / path).exists()] == []
    for name in ("attacks.py", "targets.py"):
        Path(name).write_text("raise SystemExit('the wrong file was imported')")
    assert run_process(scripts / "python", "-c", "import bench; print(bench.__file__)").startswith(str(site))
    table = run_process(scripts / "bench", "run", "--attack", "adaptive-gan", "--dataset", "cifar10", "--samples", "90")
    assert "cifar10, target robust, 90 samples: unrestricted, targeted" in table
    assert not list(data.iterdir())

    if install_source == "wheel":  # the manual's plugin, as a package of its own
        manual = (ROOT / "docs/plugins.md").read_text(encoding="utf-8")
        plugin, entry = (re.search(f"```{start}(.*?)```", manual, re.S)[1] for start in ("python", "toml"))
        Path("plugin").mkdir()
        Path("plugin/my_attack.py").write_text(plugin)
        Path("plugin/pyproject.toml").write_text(f'[project]\nname = "mine"\nversion = "1"\n{entry}')
        run_process(scripts / "python", "-m", "pip", "install", "--no-deps", "--no-build-isolation", "./plugin")
        assert "Random corners" in run_process(scripts / "bench", "list", "attacks")
        assert "noise" in run_process(
            scripts / "bench", "run", "--attack", "noise", "--dataset", "mnist", "--samples", "9"
        )
