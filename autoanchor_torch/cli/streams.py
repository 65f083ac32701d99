"""The encoding of the command line's output."""

from __future__ import annotations

import io
import os
import sys
from argparse import Namespace


def configure_streams(args: Namespace) -> None:
    """Make stdout and stderr able to print `args` and the working directory, and escape what they cannot encode.

    On Windows, a pipe or a file uses the ANSI code page, such as cp1252, and a path with escapes cannot be pasted.
    UTF-8 replaces it only if necessary, since the program that reads the pipe may expect the code page.
    """
    paths = "".join([os.getcwd(), *map(str, vars(args).values())])
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            encoding = stream.encoding
            try:
                paths.encode(encoding, "surrogateescape")
            except UnicodeEncodeError:
                encoding = "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace")
