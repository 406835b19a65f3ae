"""The packages that a machine with only torch, Triton and transformers lacks. Run as a program, it gathers them."""

import shutil
import subprocess
import sys
import tempfile
import zipfile
from importlib.util import find_spec
from pathlib import Path

_ROOT = Path(__file__).parents[2]
FOLDER = _ROOT / ".gpu-wheels"
PYTHON = (3, 12)
MOST_BYTES = 60 * 2**20

# Each with the module that it provides. They are fetched without their dependencies, so this lists those too.
PACKAGES = {
    "duckdb": "duckdb",
    "execnet": "execnet",
    "googleapis-common-protos": "google.rpc",
    "iniconfig": "iniconfig",
    "nanoarrow": "nanoarrow",
    "opentelemetry-api": "opentelemetry.trace",
    "opentelemetry-proto": "opentelemetry.proto",
    "opentelemetry-sdk": "opentelemetry.sdk",
    "opentelemetry-semantic-conventions": "opentelemetry.semconv",
    "platformdirs": "platformdirs",
    "pluggy": "pluggy",
    "protobuf": "google.protobuf",
    "psutil": "psutil",
    "pytest": "pytest",
    "pytest-timeout": "pytest_timeout",
    "pytest-xdist": "xdist",
    "scipy": "scipy",
}
_PLATFORMS = ("manylinux_2_28_x86_64", "manylinux2014_x86_64")


def gather() -> None:
    with tempfile.TemporaryDirectory() as downloads:
        target = [f"--python-version={PYTHON[0]}.{PYTHON[1]}", *(f"--platform={name}" for name in _PLATFORMS)]
        options = ["--quiet", "--no-deps", "--only-binary=:all:", f"--constraint={_ROOT / 'constraints.txt'}", *target]
        subprocess.run([sys.executable, "-m", "pip", "download", *options, "--dest", downloads, *PACKAGES], check=True)
        shutil.rmtree(FOLDER, ignore_errors=True)
        FOLDER.mkdir()
        for wheel in Path(downloads).glob("*.whl"):
            _copy_without_tests(wheel, FOLDER / wheel.name)
    num_bytes = sum(wheel.stat().st_size for wheel in FOLDER.iterdir())
    print(f"{FOLDER} holds {len(PACKAGES)} wheels, of {num_bytes / 2**20:.1f} MiB")
    if num_bytes >= MOST_BYTES:
        sys.exit(f"that is past the limit of {MOST_BYTES // 2**20} MiB")


def unpack(site: Path) -> list[str]:
    """Without pip. Returns the folders to import from: none if the wheels are absent, or for another Python."""
    if sys.version_info[:2] != PYTHON or not FOLDER.is_dir():
        return []
    for wheel in FOLDER.glob("*.whl"):
        shutil.unpack_archive(wheel, site, "zip")
    return [str(site)]


def missing() -> list[str]:
    def is_here(module: str) -> bool:
        parent = module.rpartition(".")[0]
        return (not parent or is_here(parent)) and find_spec(module) is not None

    return [package for package, module in PACKAGES.items() if not is_here(module)]


def _copy_without_tests(source: Path, target: Path) -> None:
    """SciPy's own tests would take the folder past its limit."""
    with zipfile.ZipFile(source) as whole, zipfile.ZipFile(target, "w") as trimmed:
        for entry in whole.infolist():
            if "/tests/" not in entry.filename:
                trimmed.writestr(entry, whole.read(entry))


if __name__ == "__main__":
    gather()
