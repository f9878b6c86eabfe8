"""Package discovery. Everything else is in pyproject.toml."""

from setuptools import find_packages, setup

# kernels/ is a plain folder: a top-level package of that name would shadow Hugging Face's.
setup(
    packages=[*find_packages(include=["dpadv", "dpadv.*"]), *find_packages("kernels")],
    package_dir={"dpadv_kernels": "kernels/dpadv_kernels"},
    package_data={"": ["*.toml", "*.j2", "*.css", "py.typed"], "dpadv.training": ["recipes/*.toml"]},
)
