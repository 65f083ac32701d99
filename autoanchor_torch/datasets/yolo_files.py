"""The files of a YOLO dataset: its images, their label files and its classes.txt."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from glob import escape, iglob
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from .._io import MAX_DARKNET_BYTES, MAX_LIST_BYTES, read_lines
from .._logging import logger
from .annotations import IMAGE_SUFFIXES, YOLOV5_SUFFIXES, Problem
from .filesystem import FileTree, format_windows_hint, list_files, walk_directory

_MAX_NEARBY_FILES = 20
_NON_LABEL_STEMS = "classes", "predefined_classes", "labels", "readme", "train", "val", "test"
_NON_IMAGE_SUFFIXES = ".txt", ".xml", ".json", ".csv", ".npy", ".cache", ".yaml", ".yml", ".md", ".py", ".zip"
_KNOWN_SUFFIXES = *_NON_IMAGE_SUFFIXES, *IMAGE_SUFFIXES
_SEP = re.escape(os.sep)
_LAST_IMAGE_DIRECTORY = re.compile(f"(.*{_SEP})(?:jpeg)?images({_SEP}.*)", re.IGNORECASE | re.DOTALL)


def _map_yolov5_path(path: str) -> str:
    return f"{os.sep}labels{os.sep}".join(path.rsplit(f"{os.sep}images{os.sep}", 1))


def _map_darknet_path(path: str) -> str:
    """Apply the rule of AlexeyAB's darknet. hank-ai's has no exceptions: its labels are always next to the images."""
    for split in "train2017", "val2017", "train2014", "val2014":
        path = path.replace(os.path.join(os.sep, "images", split, ""), os.path.join(os.sep, "labels", split, ""), 1)
    return path.replace(f"{os.sep}JPEGImages{os.sep}", f"{os.sep}labels{os.sep}", 1)


class LabelLookup(NamedTuple):
    """How a trainer finds the label file of an image."""

    trainer: str
    map_path: Callable[[str], str]  # replaces the image directory in a path with the label directory
    suffixes: tuple[str, ...]  # the image types that are read
    suffix_trainers: str  # the versions that read no other type


YOLOV5_LOOKUP = LabelLookup("yolov5", _map_yolov5_path, YOLOV5_SUFFIXES, "yolov5 7.0 and yolov7")
DARKNET_LOOKUP = LabelLookup(
    "darknet", _map_darknet_path, (".jpg", ".jpeg", ".png", ".bmp", ".ppm", ".tiff"), "AlexeyAB's darknet"
)


class YoloFiles:
    """The images of a dataset and their label files. As in yolov5, a path that is added twice is read once.

    Every directory path in this class ends in a separator, except the keys of `_roots`.
    """

    def __init__(self, lookup: LabelLookup = YOLOV5_LOOKUP) -> None:
        self.lookup = lookup
        self.missing: list[Problem] = []  # entries of an image list that are not an existing image
        self.missing_image_count = 0  # those of them that the trainer tries to open
        self._images: FileTree = {}
        self._label_directories: set[str] = set()
        self._roots: dict[str, str] = {}  # the directories that are read recursively, and their real paths
        self._walked: FileTree = {}
        self._nonstandard_images: set[str] = set()  # their labels are not in the trainer's label directory
        self._label_cache: dict[str, dict[str, str]] = {}

    def add_directory(self, root: str, tree: FileTree) -> None:
        # yolov5 resolves the links in a data.yaml's entry, so two entries for one directory are duplicates.
        if os.path.realpath(root) not in self._roots.values():
            self._roots[root] = os.path.realpath(root)
            self._walked.update(tree)
            for directory, names in tree.items():
                self._images.setdefault(directory, []).extend(
                    name for name in names if name.lower().endswith(IMAGE_SUFFIXES)
                )

    def add_list(self, path: str, bases: Sequence[str]) -> None:
        """Add the images that `path` lists. A relative entry is resolved next to the list first, then in `bases`."""
        list_directory = os.path.dirname(path)
        roots = list_directory, *bases, os.path.dirname(list_directory), os.getcwd()
        directories: dict[str, list[str]] = {}
        for row, line in enumerate(read_lines(path, MAX_LIST_BYTES), 1):
            entry = line.strip().strip('"').replace("\\", "/")
            name = entry.rpartition("/")[2]
            prefix = entry.removesuffix(name)
            if prefix not in directories:
                forms = prefix, prefix.removeprefix("data/")  # CVAT prefixes paths next to the list with data/
                paths = dict.fromkeys(os.path.abspath(os.path.join(root, form)) for form in forms for root in roots)
                directories[prefix] = [os.path.join(directory, "") for directory in filter(os.path.isdir, paths)]
            may_be_image = not name.lower().endswith(_NON_IMAGE_SUFFIXES)  # darknet reads any type as an image
            for directory in directories[prefix]:
                if may_be_image and os.path.isfile(directory + name):
                    self._images.setdefault(directory, []).append(name)
                    break
            else:
                if entry:
                    reason = f"{entry[:200]!r}{format_windows_hint(entry)} is not the path of an existing image"
                    self.missing.append(Problem(path, row, reason))
                if name.lower().endswith(self.lookup.suffixes):
                    self.missing_image_count += 1

    @cached_property
    def pairs(self) -> dict[str, str | None]:
        """Each image's label file, or None for a background. Access it after adding every directory and list."""
        pairs: dict[str, str | None] = {}
        for directory, images in self._images.items():
            pairs.update(self._pair_images(directory, images))
        return pairs

    @cached_property
    def unsupported_images(self) -> list[str]:
        """The labelled images of a type that the trainer does not read."""
        suffixes = self.lookup.suffixes
        return [image for image, label in self.pairs.items() if label and not image.lower().endswith(suffixes)]

    @cached_property
    def mispaired_images(self) -> list[str]:
        """The labelled images whose label file the trainer does not find."""
        return [
            image
            for image, label in self.pairs.items()
            if label and (label[-4:] != ".txt" or image in self._nonstandard_images) and not self._is_found(image)
        ]

    def read_class_names(self) -> dict[int, str]:
        """Return the names in the classes.txt of the label directories, or none if their files disagree."""
        paths = sorted(set(filter(None, map(_find_class_file, self._label_directories))))
        try:
            name_lists = {tuple(filter(None, map(str.strip, read_lines(path, MAX_DARKNET_BYTES)))) for path in paths}
        except (OSError, ValueError) as error:  # the anchors do not depend on the names
            logger.warning(f"the classes are read without names: {error}")
            return {}
        if len(name_lists) > 1:
            logger.warning(f"the classes are read without names: {len(paths)} files such as {paths[0]} disagree")
        return dict(enumerate(name_lists.pop())) if len(name_lists) == 1 else {}

    def warn_of_differences(self) -> None:
        """Log the label files that are not read here, and those that the trainer would not read."""
        unpaired = sorted(filter(_may_be_label, self._list_label_files().difference(self.pairs.values())))
        if unpaired:  # a case-insensitive file system has several spellings of one path
            spellings = {label.lower() for label in self.pairs.values() if label}
            unpaired = [path for path in unpaired if path.lower() not in spellings]
        if unpaired:
            logger.warning(f"{len(unpaired)} label files have no image and are not read, for example {unpaired[0]}")
        skipped = self.unsupported_images
        if skipped:
            logger.warning(
                f"{len(skipped)} labelled images are of a type that {self.lookup.suffix_trainers} cannot use, "
                f"for example {skipped[0]}"
            )
        mispaired = self.mispaired_images
        if mispaired:
            logger.warning(
                f"{self.lookup.trainer} would not find {len(mispaired)} of these label files: instead of "
                f"{self.pairs[mispaired[0]]} it reads {self.get_expected_label(mispaired[0])}"
            )

    def get_expected_label(self, image: str) -> str:
        """Return the path at which the trainer looks for the label file of `image`."""
        return self.lookup.map_path(image.rpartition(".")[0]) + ".txt"

    def list_nearby_files(self) -> list[str]:
        """Return the files among the images, and a few from the sibling directories that other formats use."""
        files = list_files(self._walked)
        for image in islice(self.pairs, 1):
            parent = escape(os.path.dirname(os.path.dirname(image)))
            for directory in iglob(os.path.join(parent, "[Ll]abel*", "")):  # DOTA's labelTxt and KITTI's label_2
                files += islice(iglob(escape(directory) + "*"), _MAX_NEARBY_FILES)
        return files

    def _pair_images(self, directory: str, images: list[str]) -> dict[str, str | None]:
        """Pair `images` with the files of the first label directory that has one for any of them."""
        paths = [directory + name for name in images]
        stems = [name.rpartition(".")[0] for name in images]
        names = self._walked.get(directory, [])
        unknown = []
        if names != images:
            unknown = [name for name in names if not name.lower().endswith(_KNOWN_SUFFIXES)]
        if not images and not unknown:
            return {}
        for label_directory in self._list_label_directories(directory):
            labels = self._list_labels(label_directory)
            pairs = dict(zip(paths, map(labels.get, stems)))
            if unknown:  # such a file is an image if it has a label file, and is the largest file with its stem
                unpaired = labels.keys() - stems
                candidates = [directory + name for name in unknown if name.rpartition(".")[0] in unpaired]
                candidates = sorted(filter(os.path.isfile, filter(_may_be_label, candidates)), key=os.path.getsize)
                largest = {labels[path[len(directory) :].rpartition(".")[0]]: path for path in candidates}
                pairs.update({path: label for label, path in largest.items()})
            if any(pairs.values()):
                self._label_directories.add(label_directory)
                if label_directory != self.lookup.map_path(directory):
                    self._nonstandard_images.update(pairs)
                return pairs
        return dict.fromkeys(paths)

    def _list_label_directories(self, directory: str) -> Iterator[str]:
        yield self.lookup.map_path(directory)
        if self.lookup is DARKNET_LOOKUP:  # hank-ai's rule, then that of the PyTorch ports that read .data files
            yield from (directory, _map_yolov5_path(directory))
        real_path = os.path.join(os.path.realpath(directory), "")
        if real_path not in self._images:
            yield self.lookup.map_path(real_path)
        match = _LAST_IMAGE_DIRECTORY.fullmatch(directory)  # darknet's JPEGImages, and capitalized names from Windows
        if match:
            yield from (match[1] + name + match[2] for name in ("labels", "Labels", "LABELS"))
        yield directory

    def _list_labels(self, directory: str) -> dict[str, str]:
        """Return the paths of the .txt files in `directory`, by stem."""
        if directory not in self._label_cache:
            names = self._walked.get(directory, [])
            if not names and os.path.isdir(directory):
                names = sorted(os.listdir(directory))
            self._label_cache[directory] = {
                name[:-4]: directory + name for name in names if name[-4:].lower() == ".txt"
            }
        return self._label_cache[directory]

    def _list_label_files(self) -> set[str]:
        """Return the .txt files under `_roots` and their label directories. An image list may select a subset."""
        directories = set(self._walked)
        for root in self._roots:
            visited = [root]
            for directory in filter(os.path.isdir, self._list_label_directories(os.path.join(root, ""))):
                if not any(os.path.samefile(directory, other) for other in visited):
                    directories.update(walk_directory(directory))
                    visited.append(directory)
        directories = {directory for directory in directories if f"{os.sep}ImageSets{os.sep}" not in directory}
        return {path for directory in directories for path in self._list_labels(directory).values()}

    def _is_found(self, image: str) -> bool:
        """Return whether the trainer finds a label file for `image`."""
        real_paths = [real + image[len(root) :] for root, real in self._roots.items() if image.startswith(root)]
        return any(os.path.exists(self.get_expected_label(path)) for path in (image, *real_paths))


def _may_be_label(path: str) -> bool:
    name = os.path.basename(path).lower()
    return name[0] != "." and name.partition(".")[0] not in _NON_LABEL_STEMS


def _find_class_file(label_directory: str) -> str | None:
    """Return the nearest classes.txt. labelImg writes it among the labels, and Label Studio next to labels/."""
    directory = Path(label_directory)
    names = [name.lower() for name in reversed(directory.parts)]
    depth = next((depth for depth, name in enumerate(names, 1) if name in ("labels", "images")), 0)
    candidates = (parent / "classes.txt" for parent in (directory, *islice(directory.parents, depth)))
    return next(map(str, filter(os.path.isfile, candidates)), None)
