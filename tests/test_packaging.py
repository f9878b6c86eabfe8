"""The wheel, built from the sdist as installers build it, holds every file that the package needs."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_a_wheel_built_from_the_sdist_holds_both_packages_and_their_data(tmp_path):
    source = tmp_path / "source"
    for folder in ("dpadv", "kernels", "tests"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, source)
    expected = {
        path.relative_to(package.parent).as_posix()
        for package in (source / "dpadv", source / "kernels" / "dpadv_kernels")
        for path in package.rglob("*")
        if path.is_file()
    }
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, source], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packaged = {name for name in wheel.namelist() if ".dist-info/" not in name}
        scripts = wheel.read(next(name for name in wheel.namelist() if name.endswith("entry_points.txt")))
    assert packaged == expected and "dpadv/training/recipes/digits.fast.toml" in packaged
    assert b"dpadv = dpadv.cli:main" in scripts
