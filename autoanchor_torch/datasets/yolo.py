"""YOLO datasets: pairing images with label files, and reading both."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from glob import escape, iglob
from itertools import islice
from typing import NamedTuple

import numpy as np

from .._io import MAX_LIST_BYTES, MB, read_lines
from .._logging import logger, track_progress
from .annotations import IMAGE_SUFFIXES, YOLOV5_SUFFIXES, Annotations, DatasetError, Problem, check_majority_valid
from .filesystem import FileTree, format_windows_hint, list_files, map_in_processes, walk_directory
from .image_size import read_image_size
from .yolo_rows import ParsedRows, RowConverter, parse_rows

MAX_LABEL_BYTES = 64 * MB
MIN_IMAGE_SIDE = 10
_IMAGES_PER_BATCH, _MIN_BATCHES_PER_WORKER = 500, 4
_MAX_NEARBY_FILES = 20
_NON_LABEL_STEMS = "classes", "predefined_classes", "labels", "readme", "train", "val", "test"
_NON_IMAGE_SUFFIXES = ".txt", ".xml", ".json", ".csv", ".npy", ".cache", ".yaml", ".yml", ".md", ".py", ".zip"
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
        self._lookup = lookup
        self.missing: list[Problem] = []  # entries of an image list that are not an existing image
        self._images: FileTree = {}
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
            # As in darknet, a listed file of an unknown type is read as an image.
            for directory in () if name.lower().endswith(_NON_IMAGE_SUFFIXES) else directories[prefix]:
                if os.path.isfile(directory + name):
                    self._images.setdefault(directory, []).append(name)
                    break
            else:
                if entry:
                    reason = f"{entry[:200]!r}{format_windows_hint(entry)} is not the path of an existing image"
                    self.missing.append(Problem(path, row, reason))

    @cached_property
    def pairs(self) -> dict[str, str | None]:
        """Each image's label file, or None for a background. Access it after adding every directory and list."""
        pairs: dict[str, str | None] = {}
        for directory, images in self._images.items():
            pairs.update(self._pair_images(directory, images))
        return pairs

    def warn_of_differences(self) -> None:
        """Log the label files that are not read here, and those that the trainer would not read."""
        unpaired = sorted(filter(_may_be_label, self._list_label_files().difference(self.pairs.values())))
        if unpaired:  # a case-insensitive file system has several spellings of one path
            spellings = {label.lower() for label in self.pairs.values() if label}
            unpaired = [path for path in unpaired if path.lower() not in spellings]
        if unpaired:
            logger.warning(f"{len(unpaired)} label files have no image and are not read, for example {unpaired[0]}")
        skipped = [
            image for image, label in self.pairs.items() if label and not image.lower().endswith(self._lookup.suffixes)
        ]
        if skipped:
            logger.warning(
                f"{len(skipped)} labelled images are of a type that {self._lookup.suffix_trainers} cannot use, "
                f"for example {skipped[0]}"
            )
        misplaced = [
            image
            for image, label in self.pairs.items()
            if label and (label[-4:] != ".txt" or image in self._nonstandard_images) and not self._is_found(image)
        ]
        if misplaced:
            logger.warning(
                f"{self._lookup.trainer} would not find {len(misplaced)} of these label files: instead of "
                f"{self.pairs[misplaced[0]]} it reads {self.get_expected_label(misplaced[0])}"
            )

    def get_expected_label(self, image: str) -> str:
        """Return the path at which the trainer looks for the label file of `image`."""
        return self._lookup.map_path(image.rpartition(".")[0]) + ".txt"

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
        paths, stems = [directory + name for name in images], [name.rpartition(".")[0] for name in images]
        names, known_suffixes = self._walked.get(directory, []), (*_NON_IMAGE_SUFFIXES, *IMAGE_SUFFIXES)
        unknown = [name for name in names if not name.lower().endswith(known_suffixes)] if names != images else []
        for label_directory in self._list_label_directories(directory) if images or unknown else ():
            labels = self._list_labels(label_directory)
            pairs = dict(zip(paths, map(labels.get, stems)))
            if unknown:  # such a file is an image if it has a label file, and is the largest file with its stem
                unpaired = labels.keys() - stems
                candidates = [directory + name for name in unknown if name.rpartition(".")[0] in unpaired]
                candidates = sorted(filter(os.path.isfile, filter(_may_be_label, candidates)), key=os.path.getsize)
                largest = {labels[path[len(directory) :].rpartition(".")[0]]: path for path in candidates}
                pairs.update({path: label for label, path in largest.items()})
            if any(pairs.values()):
                if label_directory != self._lookup.map_path(directory):
                    self._nonstandard_images.update(pairs)
                return pairs
        return dict.fromkeys(paths)

    def _list_label_directories(self, directory: str) -> Iterator[str]:
        yield self._lookup.map_path(directory)
        if self._lookup is DARKNET_LOOKUP:  # hank-ai's rule, then that of the PyTorch ports that read .data files
            yield from (directory, _map_yolov5_path(directory))
        real_path = os.path.join(os.path.realpath(directory), "")
        if real_path not in self._images:
            yield self._lookup.map_path(real_path)
        match = _LAST_IMAGE_DIRECTORY.fullmatch(directory)  # darknet's JPEGImages, and capitalized names from Windows
        if match:
            yield from (match[1] + name + match[2] for name in ("labels", "Labels", "LABELS"))
        yield directory

    def _list_labels(self, directory: str) -> dict[str, str]:
        """Return the paths of the .txt files in `directory`, by stem."""
        if directory not in self._label_cache:
            names = self._walked.get(directory) or (sorted(os.listdir(directory)) if os.path.isdir(directory) else [])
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


class _ScannedBatch(NamedTuple):
    image_sizes: np.ndarray  # (images, 2); 0 unless the image's label file was read
    rows: ParsedRows
    unreadable: dict[int, Problem]  # by image index


def read_image_list(
    path: str, bases: Sequence[str], data_format: str | None, lookup: LabelLookup = YOLOV5_LOOKUP
) -> Annotations:
    """Read the labels of the images that `path` lists. Relative entries may start from `bases`."""
    files = YoloFiles(lookup)
    files.add_list(path, bases)
    if not files.pairs:
        example = f": {files.missing[0]}" if files.missing else ""
        raise DatasetError(f"{path} lists no image that exists{example}", [path])
    return read_yolo(files, data_format)


def read_yolo(files: YoloFiles, data_format: str | None, pose_column_count: int | None = None) -> Annotations:
    """Read the labels of `files`, which has at least one image. `pose_column_count` follows from `kpt_shape`."""
    images = sorted(files.pairs)
    labels = list(map(files.pairs.get, images))
    if not any(labels):
        example = files.get_expected_label(images[0])
        message = f"no boxes: none of the {len(images)} images has a label file, such as {example}"
        raise DatasetError(message, files.list_nearby_files())
    location = " ... ".join(dict.fromkeys(map(os.path.dirname, (images[0], images[-1]))))
    background_count = labels.count(None)
    logger.info(f"Reading YOLO labels of {len(images)} images, {background_count} with no label file, in {location}")

    step = _IMAGES_PER_BATCH
    batches = [
        (start, images[start : start + step], labels[start : start + step]) for start in range(0, len(images), step)
    ]
    with map_in_processes(_scan_batch, batches, _MIN_BATCHES_PER_WORKER) as results:
        files.warn_of_differences()
        scans = list(track_progress(results, "Scanning labels", f" x {step} images", len(batches)))

    unreadable = {image: problem for scan in scans for image, problem in scan.unreadable.items()}
    invalid = [problem for image, problem in unreadable.items() if labels[image]]
    check_majority_valid(invalid, len(images) - background_count, "labelled images")
    check_majority_valid(invalid + files.missing, len(images) + len(files.missing), "listed images")

    converter = RowConverter([label or "" for label in labels], data_format, pose_column_count)
    table, image, row = converter.convert_rows([scan.rows for scan in scans])
    image_sizes = np.concatenate([scan.image_sizes for scan in scans])
    was_read = image_sizes[:, 0] > 0
    return Annotations(
        sizes=np.ascontiguousarray(table[:, 3:]),
        centres=np.ascontiguousarray(table[:, 1:3]),
        cls=table[:, 0].astype(np.int32),
        image=image,
        row=row,
        image_sizes=image_sizes,
        image_file=was_read.cumsum(dtype=np.int32) - 1,
        image_names=images,
        files=[label for label, read in zip(labels, was_read.tolist()) if label and read],
        skipped=[*files.missing, *unreadable.values(), *converter.skipped],
        misread=converter.misread,
        has_polygons=converter.has_polygons,
    )


def _scan_batch(batch: tuple[int, list[str], list[str | None]]) -> _ScannedBatch:
    first_index, images, labels = batch
    sides: list[int] = []
    contents: list[list[str]] = []
    unreadable = {}
    for index, (image, label) in enumerate(zip(images, labels), first_index):
        current_file = image
        try:
            width, height = read_image_size(image)
            if width < MIN_IMAGE_SIDE or height < MIN_IMAGE_SIDE:
                raise ValueError(f"trainers skip an image with a side under {MIN_IMAGE_SIDE} px")
            if label:
                current_file = label
                contents.append(read_lines(label, MAX_LABEL_BYTES))
                sides += width, height
                continue
        except (OSError, ValueError) as error:
            unreadable[index] = Problem(current_file, 0, str(error))
        contents.append([])
        sides += 0, 0
    return _ScannedBatch(np.array(sides, np.float32).reshape(-1, 2), parse_rows(contents, first_index), unreadable)
