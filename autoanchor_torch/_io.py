"""Size-limited reading of text and YAML files, which runs none of their content, and writing them back."""

from __future__ import annotations

import codecs
import errno
import os
import re
import stat
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Union

if TYPE_CHECKING:
    import yaml

FilePath = Union[str, "os.PathLike[str]"]

MB = 1 << 20
MAX_YAML_BYTES = 2 * MB
MAX_YAML_VALUES = 1_000_000
MAX_YAML_DEPTH = 50
MAX_DARKNET_BYTES = 2 * MB
MAX_LIST_BYTES = 1024 * MB
# Opening a pipe must not block until it has a writer, and Windows must not translate line endings.
READ_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
_SMALL_FILE_BYTES = 1 << 16
# From a read-only directory, a bind mount, another user's file, or a file system without owners.
_NOT_REPLACEABLE_ERRORS = errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY, errno.EXDEV, errno.EINVAL, errno.ENOTSUP
_UTF16_BOMS = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE
# Text in another code page decodes to these as UTF-8. YAML would reject them, or treat them as line endings.
_INVALID_YAML_CHARACTERS = re.compile("[\x7f-\x9f\u2028\u2029\udc80-\udcff\ufffe\uffff]")


def check_file(path: FilePath, limit: int) -> None:
    """Raise ValueError unless `path` is a regular file of at most `limit` bytes."""
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"{path} is not a regular file")
    if status.st_size > limit:
        raise ValueError(f"{path} is larger than the limit of {limit // MB} MB")


def check_not_lfs_pointer(path: FilePath) -> None:
    """Raise ValueError if `path` is the text file that a clone without Git LFS has instead of the content."""
    if os.path.isfile(path) and read_head(path, 64).startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer, not the file itself: download it with `git lfs pull`")


def read_bytes(path: FilePath, limit: int) -> bytes:
    # Most files are small, and for those a file object and a `stat` cost more than the read.
    content = _read_prefix(path, _SMALL_FILE_BYTES)
    if 0 < len(content) < min(_SMALL_FILE_BYTES, limit):
        return content
    check_file(path, limit)
    with open(path, "rb", buffering=0) as file:
        return file.read()


def read_head(path: FilePath, count: int) -> bytes:
    """Return the first `count` bytes without BOM and NUL bytes, so that ASCII keywords also match in UTF-16."""
    return _read_prefix(path, count).replace(b"\0", b"").lstrip(codecs.BOM_UTF8 + codecs.BOM_UTF16)


def _read_prefix(path: FilePath, count: int) -> bytes:
    """Return the first `count` bytes, or none if the file cannot be read."""
    try:
        file = os.open(path, READ_FLAGS)
        try:
            return os.read(file, count)
        finally:
            os.close(file)
    except OSError:
        return b""


def as_text(content: bytes, path: FilePath) -> str:
    """Decode `content` as UTF-8. Invalid bytes become surrogates, which are valid in paths and can be written back."""
    if content.startswith(_UTF16_BOMS) or 0 in content[:2]:
        raise ValueError(f"{path} is not UTF-8 text: save it as UTF-8")
    return content.decode("utf-8", "surrogateescape")


def read_text(path: FilePath, limit: int) -> str:
    return as_text(read_bytes(path, limit), path)


def read_lines(path: FilePath, limit: int) -> list[str]:
    return read_text(path, limit).replace("\ufeff", "").splitlines()


def write_text(path: FilePath, text: str) -> None:
    """Write `text` from `read_text`. An existing file keeps its links, mode and owner. Atomic where that allows."""
    path = os.path.realpath(path)
    content = text.encode("utf-8", "surrogateescape")
    if not os.path.isdir(os.path.dirname(path)):
        raise FileNotFoundError(f"{path} is in a directory that does not exist")
    status = os.stat(path) if os.path.exists(path) else None
    if status and not stat.S_ISREG(status.st_mode):
        raise ValueError(f"{path} is not a regular file")
    if status and not os.access(path, os.W_OK):
        raise PermissionError(f"{path} is read-only")
    # Not tempfile: on Windows, its directories have an owner-only ACL, which a file keeps when it is moved out.
    temporary_path = os.path.join(os.path.dirname(path), f".autoanchor-{os.urandom(8).hex()}")
    try:
        if status is None or status.st_nlink == 1:
            _write_bytes(temporary_path, content, "xb")
            if status:
                _copy_permissions(status, temporary_path)
            os.replace(temporary_path, path)
            return
    except OSError as error:
        if error.errno not in _NOT_REPLACEABLE_ERRORS:  # such as a full disk, where writing in place could truncate it
            raise
    finally:
        with suppress(OSError):
            os.remove(temporary_path)
    _write_bytes(path, content, "r+b" if status else "xb")


def _copy_permissions(status: os.stat_result, path: str) -> None:
    if hasattr(os, "chown"):
        os.chown(path, status.st_uid, status.st_gid)
    os.chmod(path, stat.S_IMODE(status.st_mode))


def _write_bytes(path: str, content: bytes, mode: str) -> None:
    with open(path, mode) as file:
        file.write(content)
        file.truncate()
        file.flush()
        os.fsync(file.fileno())


def parse_yaml(text: str, path: FilePath) -> tuple[dict[str, Any], yaml.MappingNode]:
    """Return the mapping in `text`, with every scalar as a string, and its node, whose marks index `text`."""
    import yaml  # not at module level, where it would slow down a trainer's first call

    # Text pasted from a web page has no-break spaces as indentation and after keys, which yolov5 ignores.
    text = re.sub("(?m)(^|(?<=:)) *\xa0[ \xa0]*", lambda match: " " * len(match[0]), text)
    try:
        loader = yaml.BaseLoader(_INVALID_YAML_CHARACTERS.sub("\ufffd", text))
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            raise ValueError(f"{path} is not a YAML file of 'key: value' lines")
        if _count_values(root, {}, 0) > MAX_YAML_VALUES:
            raise ValueError(f"{path} expands through its aliases to more than the limit of {MAX_YAML_VALUES:,} values")
        return loader.construct_document(root), root
    except RecursionError:
        raise ValueError(f"{path} is nested deeper than the limit of {MAX_YAML_DEPTH} levels") from None
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from None


def _count_values(node: yaml.Node, sizes: dict[int, int], depth: int) -> int:
    if depth > MAX_YAML_DEPTH:
        raise RecursionError
    if id(node) not in sizes:
        children = [] if isinstance(node.value, str) else node.value
        if children and isinstance(children[0], tuple):  # a mapping
            children = [child for pair in children for child in pair]
        sizes[id(node)] = 1 + sum(_count_values(child, sizes, depth + 1) for child in children)
    return sizes[id(node)]
