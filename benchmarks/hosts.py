"""Install the trainers from PyPI into .hosts/:  python -m benchmarks.hosts

They are GPL or AGPL, so they are peers that we run and never part of this repository. Each has its own directory,
because their package names collide, and none of their pinned dependencies is installed.
"""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
HOSTS = ROOT / ".hosts"
RELEASES = ("yolov5==7.0.14", "yolov5==5.0.0", "yolov7detect==1.0.1")


def get_directory(release: str) -> Path:
    return HOSTS / release.replace("==", "-")


def require_yolov5() -> Path:
    if not get_directory(RELEASES[0]).exists():
        sys.exit("yolov5 is not installed: run `python -m benchmarks.hosts` first")
    return get_directory(RELEASES[0])


def use_yolov5(work_directory: Path) -> Path:
    """Make yolov5 7.0.14 importable in this process, offline, and return its package directory."""
    from benchmarks import offline

    host = require_yolov5()
    offline.prepare(work_directory)
    sys.path.insert(0, str(host))
    return host / "yolov5"


if __name__ == "__main__":
    for release in RELEASES:
        if not get_directory(release).exists():
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
            subprocess.run([*pip, "--target", str(get_directory(release)), release], check=True)
