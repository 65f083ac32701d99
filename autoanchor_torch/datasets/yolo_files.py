"""The images of a YOLO data set, and the label file that goes with each."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from glob import escape, iglob
from itertools import islice

from .._io import MAX_LIST_BYTES, read_lines
from .._logging import logger
from .annotations import Problem
from .images import IMAGE_SUFFIXES, YOLOV5_SUFFIXES, is_image
from .tree import Tree, files_in, walk

_NOT_LABELS = "classes", "predefined_classes", "labels", "readme", "train", "val", "test"
_KNOWN = ".txt", *IMAGE_SUFFIXES, ".xml", ".json", ".csv", ".npy", ".cache", ".yaml", ".yml", ".md", ".py", ".zip"
_NEARBY_FILES = 20
_SEP = re.escape(os.sep)
_LAST_IMAGE_FOLDER = re.compile(f"(.*{_SEP})(?:jpeg)?images({_SEP}.*)", re.IGNORECASE | re.DOTALL)


class YoloFiles:
    """Collects images from folders and lists. As in the trainers, a path that comes twice counts once."""

    def __init__(self) -> None:
        self.missing: list[Problem] = []  # lines of a list that lead to no image
        self._folders: Tree = {}  # where images may be
        self._roots: dict[str, str] = {}  # the folders that are read whole, and their real paths
        self._walked: Tree = {}
        self._labelled_elsewhere: set[str] = set()  # images whose labels are not in the trainer's folder
        self._label_names: dict[str, dict[str, str]] = {}

    def add_folder(self, root: str, tree: Tree) -> None:
        # Trainers follow the links in a data.yaml's entry, so two entries for one folder are the same.
        if os.path.realpath(root) not in self._roots.values():
            self._roots[root] = os.path.realpath(root)
            self._walked.update(tree)
            self._add(tree)

    def add_list(self, path: str, bases: Sequence[str]) -> None:
        """A relative entry is looked for beside the list, then under each of `bases`."""
        home = os.path.dirname(path)
        roots = home, *bases, os.path.dirname(home), os.getcwd()
        places: dict[str, list[str]] = {}
        listed: Tree = {}
        for number, line in enumerate(read_lines(path, MAX_LIST_BYTES), 1):
            entry = line.strip().strip('"').replace("\\", "/")
            if not is_image(entry):
                if entry:
                    self.missing.append(Problem(path, number, f"{entry[:200]!r} is not the path of an image"))
                continue
            name = entry.rpartition("/")[2]
            prefix = entry[: -len(name)]
            if prefix not in places:
                forms = prefix, prefix.removeprefix("data/")  # CVAT lists what is beside the file as under data/
                folders = dict.fromkeys(os.path.join(root, form) for form in forms for root in roots)
                places[prefix] = [os.path.join(os.path.abspath(f), "") for f in folders if os.path.isdir(f)]
            for folder in places[prefix]:
                if os.path.isfile(folder + name):
                    listed.setdefault(folder, []).append(name)
                    break
            else:
                reason = f"the image {entry[:200]} was not found{windows_hint(entry)}"
                self.missing.append(Problem(path, number, reason))
        self._add(listed)

    @cached_property
    def pairs(self) -> dict[str, str | None]:
        """Each image's label file, or None for a background. Ask once every folder and list is added."""
        pairs: dict[str, str | None] = {}
        for folder, names in self._folders.items():
            images = list(filter(is_image, names))
            unknown = [name for name in names if not name.lower().endswith(_KNOWN)] if images != names else []
            pairs.update(self._pairs_in(folder, images, unknown))
        return pairs

    def warn_of_differences(self) -> None:
        """Count the label files that we do not read, and those that the trainer would not."""
        unread = sorted(filter(_may_be_label, self._label_files().difference(self.pairs.values())))
        if unread:  # where letter case does not matter, a file may have been read under another spelling
            spellings = {label.lower() for label in self.pairs.values() if label}
            unread = [path for path in unread if path.lower() not in spellings]
        if unread:
            logger.warning(
                f"{len(unread)} label files have no image that leads to them, and are not read: {unread[0]} is one"
            )
        skipped = [
            image for image, label in self.pairs.items() if label and not image.lower().endswith(YOLOV5_SUFFIXES)
        ]
        if skipped:
            logger.warning(
                f"{len(skipped)} labelled images are of a type that yolov5 7.0 and yolov7 skip: {skipped[0]} is one"
            )
        unseen = [
            (label, _trainer_label(image))
            for image, label in self.pairs.items()
            if label and (label[-4:] != ".txt" or image in self._labelled_elsewhere) and not self._trainer_finds(image)
        ]
        if unseen:
            label, place = unseen[0]
            logger.warning(f"yolov5 would not find {len(unseen)} of these label files: for {label} it looks at {place}")

    def nearby(self) -> Iterator[str]:
        """Files among the images, and some from the folders beside theirs, where other formats keep labels."""
        yield from files_in(self._walked)
        for image in islice(self.pairs, 1):
            parent = escape(os.path.dirname(os.path.dirname(image)))
            for folder in iglob(os.path.join(parent, "[Ll]abel*", "")):  # DOTA's labelTxt and KITTI's label_2
                yield from islice(iglob(escape(folder) + "*"), _NEARBY_FILES)

    def _add(self, tree: Tree) -> None:
        for folder, names in tree.items():
            self._folders[folder] = self._folders.get(folder, []) + names

    def _pairs_in(self, folder: str, images: list[str], unknown: list[str]) -> dict[str, str | None]:
        """From the first label folder that has a file for one of them. `unknown` files are images if they have one."""
        stems = [name.rpartition(".")[0] for name in images]
        for place in self._label_folders(folder) if images or unknown else ():
            labels = self._labels_in(place)
            found = dict(zip([folder + name for name in images], map(labels.get, stems)))
            if unknown:
                spare = labels.keys() - stems
                paths = [folder + name for name in unknown if name.rpartition(".")[0] in spare]
                # Of several files with one stem, the others are sidecars.
                paths = sorted(filter(os.path.isfile, filter(_may_be_label, paths)), key=os.path.getsize)
                largest = {labels[path[len(folder) :].rpartition(".")[0]]: path for path in paths}
                found.update({path: label for label, path in largest.items()})
            if any(found.values()):
                if place != trainer_label_folder(folder):
                    self._labelled_elsewhere.update(found)
                return found
        return dict.fromkeys(folder + name for name in images)

    def _label_folders(self, folder: str) -> Iterator[str]:
        yield trainer_label_folder(folder)
        real = os.path.join(os.path.realpath(folder), "")
        if real not in self._folders:
            yield trainer_label_folder(real)
        parts = _LAST_IMAGE_FOLDER.fullmatch(folder)  # darknet's JPEGImages, and names from Windows
        if parts:
            yield from (parts[1] + name + parts[2] for name in ("labels", "Labels", "LABELS"))
        yield folder

    def _labels_in(self, folder: str) -> dict[str, str]:
        """The text files of a folder, by their names less the extension."""
        if folder not in self._label_names:
            names = self._walked.get(folder) or (sorted(os.listdir(folder)) if os.path.isdir(folder) else [])
            self._label_names[folder] = {name[:-4]: folder + name for name in names if name[-4:].lower() == ".txt"}
        return self._label_names[folder]

    def _label_files(self) -> set[str]:
        """The text files in the folders that are read whole, and in their label folders. A list may name only some."""
        folders = dict.fromkeys(self._walked)
        for root in self._roots:
            seen = [root]
            for place in filter(os.path.isdir, self._label_folders(os.path.join(root, ""))):
                if not any(os.path.samefile(place, other) for other in seen):
                    folders.update(dict.fromkeys(walk(place)))
                    seen.append(place)
        lists = f"{os.sep}ImageSets{os.sep}"
        return {path for folder in folders if lists not in folder for path in self._labels_in(folder).values()}

    def _trainer_finds(self, image: str) -> bool:
        resolved = [real + image[len(root) :] for root, real in self._roots.items() if image.startswith(root)]
        return any(os.path.exists(_trainer_label(path)) for path in (image, *resolved))


def _trainer_label(image: str) -> str:
    folder, name = os.path.split(image)
    return f"{trainer_label_folder(os.path.join(folder, ''))}{name.rpartition('.')[0]}.txt"


def trainer_label_folder(image_folder: str) -> str:
    """Both end in a separator."""
    return f"{os.sep}labels{os.sep}".join(image_folder.rsplit(f"{os.sep}images{os.sep}", 1))


def windows_hint(path: str) -> str:
    return " (it is a Windows path)" if path[1:2] == ":" and os.name != "nt" else ""


def _may_be_label(path: str) -> bool:
    name = os.path.basename(path).lower()
    return name[0] != "." and name.partition(".")[0] not in _NOT_LABELS
