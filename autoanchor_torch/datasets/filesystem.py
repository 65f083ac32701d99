"""Directory traversal and path resolution."""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable

from .._logging import logger

MAX_DIRECTORY_DEPTH = 100
MAX_PATHS_PER_DIRECTORY = 100

FileTree = dict[str, list[str]]
"""Directory paths, each ending in a separator, and the sorted names of their files."""


def walk_directory(root: str) -> FileTree:
    """Return every file under `root` that is not hidden. As in yolov5, a directory is listed once per link to it."""
    tree: FileTree = {}
    visit_counts: Counter[str] = Counter()
    pending: list[tuple[str, str, tuple[str, ...]]] = [(root, os.path.realpath(root), ())]
    while pending:
        directory, real_path, ancestors = pending.pop()
        if real_path in ancestors:
            raise ValueError(f"{directory} is a symbolic link loop: it resolves to {real_path}")
        if len(ancestors) > MAX_DIRECTORY_DEPTH:
            raise ValueError(f"{root} is nested deeper than the limit of {MAX_DIRECTORY_DEPTH} directories")
        visit_counts[real_path] += 1
        if visit_counts[real_path] > MAX_PATHS_PER_DIRECTORY:
            raise ValueError(f"more than the limit of {MAX_PATHS_PER_DIRECTORY} paths resolve to {real_path}")
        names = tree[os.path.join(directory, "")] = []
        with os.scandir(directory) as entries:
            for entry in entries:
                if entry.name[0] == ".":
                    continue
                if entry.is_file() or not os.path.isdir(entry):
                    names.append(entry.name)
                else:
                    target = os.path.realpath(entry) if _is_link(entry) else os.path.join(real_path, entry.name)
                    pending.append((entry.path, target, (*ancestors, real_path)))
        names.sort()
    return dict(sorted(tree.items()))


def _is_link(entry: os.DirEntry[str]) -> bool:
    if sys.platform == "win32":  # `is_symlink` is False for a junction
        return bool(entry.stat(follow_symlinks=False).st_reparse_tag)
    return entry.is_symlink()


def list_files(tree: FileTree, suffix: str = "") -> list[str]:
    """Return the paths in `tree` that end in `suffix`, ignoring case."""
    return [directory + name for directory, names in tree.items() for name in names if name.lower().endswith(suffix)]


def normalize_path(path: str) -> str:
    """Expand `~` and convert backslashes, in a path from a user's file."""
    return os.path.expanduser(path.replace("\\", "/"))


def resolve_path(candidates: Iterable[str], subject: str, exists: Callable[[str], bool] = os.path.exists) -> str:
    """Return the first of `candidates` that exists, and warn if another is a different file. `subject` names it."""
    paths = list(dict.fromkeys(map(os.path.abspath, candidates)))
    existing = list(filter(exists, paths))
    if not existing:
        raise FileNotFoundError(f"{subject} was not found. Tried:" + "".join(f"\n  {path[:400]}" for path in paths))
    other = next((path for path in existing if not os.path.samefile(path, existing[0])), None)
    if other:
        logger.warning(f"{subject} is read from {existing[0]}, but {other} exists too. Use an absolute path to choose")
    return existing[0]


def format_windows_hint(*paths: str) -> str:
    return " (a Windows path)" if os.name != "nt" and any(path[1:2] == ":" for path in paths) else ""
