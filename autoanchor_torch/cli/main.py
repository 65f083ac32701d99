"""The entry point and its arguments. torch is imported only after parsing, so that --help is fast."""

from __future__ import annotations

import argparse
import logging
import math
import os
import re
import sys
import traceback
from argparse import Namespace
from collections.abc import Sequence

from .. import __version__
from .._constants import ANCHOR_FORMATS, DATA_FORMATS, MIN_BOXES_FOR_CUDA, MIN_BPR
from .._logging import escape_control_characters, raise_log_level
from .streams import configure_streams

USAGE_ERROR = 2
CRASH = 3

_MIN_INPUT_SIZE = 32
_DEVICES = f"cpu, cuda, cuda:1... (default: cpu, or cuda from {MIN_BOXES_FOR_CUDA:,} boxes)"
_MODELS = "a model file (.yaml), a darknet .cfg, a checkpoint, or an ONNX or TorchScript export"


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default `sys.argv[1:]`, and return its exit status."""
    args = build_parser().parse_args(argv)
    if getattr(args, "operand", None) is not None:
        setattr(args, args.operand_name, args.operand)
    with raise_log_level(logging.WARNING if args.quiet else logging.NOTSET):
        if args.command == "run":
            return _run_trainer(args)
        return _run_with_exit_status(args)


def _run_with_exit_status(args: Namespace) -> int:
    try:
        configure_streams(args)
        status = _run_command(args)
        sys.stdout.flush()
    except BrokenPipeError:  # piped into `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, ImportError) as error:
        return _report_error(error)
    except KeyboardInterrupt:
        return 130
    except Exception:  # Python would exit with 1, which means that a check failed
        traceback.print_exc()
        return CRASH
    return status


def _run_command(args: Namespace) -> int:
    if args.command == "demo":
        from .demo import run_demo

        return run_demo(args)
    if args.command == "show":
        from .commands import run_show

        return run_show(args)

    from ..datasets.dispatch import prefetch_labels

    # The labels are read while torch is imported, which takes about as long as reading a large dataset.
    with prefetch_labels(args.data, args.split, args.data_format) as read_labels:
        from .commands import run_check, run_fit, run_sweep

        return {"check": run_check, "fit": run_fit, "sweep": run_sweep}[args.command](args, read_labels)


def _run_trainer(args: Namespace) -> int:
    from ..yolov5.monkey_patch import prepare_script, unpatch

    if not args.arguments:
        return _report_error(ValueError("pass a script to run, such as train.py, or -m and a module"))
    try:
        configure_streams(args)
        run = prepare_script(
            args.arguments,
            args.module,
            args.local_rank,
            force=args.force,
            min_bpr=args.min_bpr,
            device=args.device,
            plain=args.plain,
        )
    except (ValueError, OSError, RuntimeError, ImportError) as error:
        unpatch()
        return _report_error(error)
    run()  # the trainer's exceptions and exit status propagate
    return 0


def _report_error(error: Exception) -> int:
    message = str(error)
    if isinstance(error, OSError) and error.filename:
        message = f"{error.filename}: {error.strerror}"  # `str` doubles the backslashes of a path
        if isinstance(error, PermissionError) and os.name == "nt":  # also the error for a sharing violation
            message += ". If another program has the file open, close it there"
    print(f"autoanchor: error: {escape_control_characters(message)}", file=sys.stderr)
    return USAGE_ERROR


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="autoanchor", description="Check and fit anchor boxes for YOLO detectors.")
    parser.add_argument("--version", action="version", version=f"autoanchor_torch {__version__}")
    parser.add_argument("--local-rank", "--local_rank", help=argparse.SUPPRESS)  # from torch.distributed.launch
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str, usage: str | None = None) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, usage=usage)
        command.add_argument("-q", "--quiet", action="store_true", help="log only warnings, with no progress bar")
        return command

    check = add_command("check", "report how well anchors fit a dataset, and what to run next; exit with 1 on failure")
    _add_data(check)
    _add_model(check)
    _add_min_bpr(check, MIN_BPR)
    check.add_argument("--limit", type=int, metavar="N", help="list N flagged labels, or all for 0")
    check.add_argument("--crops", metavar="FILE", help="save a contact sheet of the flagged labels (.png or .jpg)")
    check.add_argument("--weights", type=_reject_weights, help=argparse.SUPPRESS)
    _add_output(check, "text", "json")

    fit = add_command("fit", "fit anchors to a dataset")
    _add_data(fit)
    _add_model(fit)
    fit.add_argument("-n", type=int, help="total number of anchors (default: the model's count, or 9)")
    fit.add_argument("--layers", type=int, metavar="N", help="number of layers, if no model specifies it")
    destination = fit.add_mutually_exclusive_group()
    destination.add_argument("--output", metavar="FILE", help="write a copy of the model file with the new anchors")
    destination.add_argument("--write", action="store_true", help="write the anchors to the model file itself")
    _add_plain(fit)
    _add_min_bpr(fit, MIN_BPR)
    _add_search(fit)
    _add_anchor_formats(fit)
    _add_plot(fit)

    show = add_command("show", "print the anchors of a checkpoint, an export or a model file, or copy them")
    _add_operand(show, "model", _MODELS, "--model", "--cfg")
    show.add_argument("--weights", type=_reject_weights, help=argparse.SUPPRESS)
    _add_strides(show)
    _add_input_size(show)
    _add_anchor_formats(show)
    show.add_argument("--write", metavar="FILE", help="write the anchors to this model file (.yaml or .cfg)")

    sweep = add_command("sweep", "compare numbers of anchors, image sizes and a P2 layer")
    _add_data(sweep)
    _add_model(sweep)
    sweep.add_argument("-n", type=int, nargs="+", help="numbers of anchors (default: a few near the model's count)")
    sweep.add_argument(
        "--sizes",
        type=int,
        nargs="+",
        metavar="PX",
        help="long sides (default: --img-size, the recommended size, and up to two others)",
    )
    _add_plain(sweep)
    _add_search(sweep)
    _add_output(sweep, "text", "json")

    usage = "%(prog)s [-q] [--force] [--plain] [--min-bpr BPR] [--device DEVICE] (SCRIPT | -m MODULE) [ARGS ...]"
    run = add_command("run", "run a trainer, unedited, with this package in place of its AutoAnchor", usage)
    run.add_argument("--force", action="store_true", help="refit even if the anchors pass the check")
    _add_plain(run)
    _add_min_bpr(run, None)
    run.add_argument("--device", help=f"where a refit searches: {_DEVICES}")
    run.add_argument("-m", dest="module", action="store_true", help="run a module, such as yolov5.train")
    # One list for the script and its arguments, because argparse consumes a "--" that follows a positional.
    run.add_argument("arguments", nargs=argparse.REMAINDER, metavar="SCRIPT", help="train.py and its arguments")

    demo = add_command("demo", "fit a generated dataset, and print before and after")
    _add_plot(demo)
    return parser


def _add_operand(parser: argparse.ArgumentParser, name: str, description: str, *flags: str) -> None:
    """Add a required argument that is either positional or follows one of `flags`, as in the trainer."""
    group = parser.add_mutually_exclusive_group(required=True)
    group.add_argument(name, nargs="?", help=description)
    group.add_argument(*flags, dest="operand", metavar=name.upper(), help="the same, as an option")
    parser.set_defaults(operand_name=name)


def _add_data(parser: argparse.ArgumentParser) -> None:
    data_help = "a data.yaml, a directory, an image list, a COCO .json, a Pascal VOC directory or a darknet .data"
    _add_operand(parser, "data", data_help, "--data")
    _add_input_size(parser)
    stretch_help = "images are stretched to the input, not letterboxed (default: only for a darknet cfg)"
    parser.add_argument("--stretch", action=argparse.BooleanOptionalAction, help=stretch_help)
    parser.add_argument("--split", default="train", help="a data.yaml's key, or a VOC image set (default: train)")
    parser.add_argument("--data-format", choices=DATA_FORMATS, help="how to read a dataset that is ambiguous")
    parser.add_argument("--single-cls", action="store_true", help="treat all boxes as one class")
    hyp_help = "the trainer's hyperparameters (default: a checkpoint's own, or else yolov5's default ones)"
    parser.add_argument("--hyp", metavar="FILE", help=hyp_help)
    parser.add_argument("--thr", type=float, help="the trainer's anchor_t (default: as in the hyperparameters)")
    aspect_help = "the aspect ratio from which the trainer drops a box (default: 100; 20 with a v5.0 or yolov7 --hyp)"
    parser.add_argument("--max-aspect", type=float, metavar="RATIO", help=aspect_help)
    parser.add_argument("--rect", action="store_true", help="the trainer runs with --rect, which has no mosaic")
    scale_help = "the trainer varies the long side over this range; its --multi-scale is 320 960 at 640 px"
    parser.add_argument("--multi-scale", type=int, nargs=2, metavar=("MIN", "MAX"), help=scale_help)
    parser.add_argument("--device", help=_DEVICES)


def _add_input_size(parser: argparse.ArgumentParser) -> None:
    size_help = "the network's input: the long side, or WIDTHxHEIGHT (default: the model's, or else 640)"
    parser.add_argument("--img-size", "--imgsz", "--img", type=_parse_input_size, metavar="PX", help=size_help)


def _add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", "--cfg", help=f"{_MODELS} (default: yolov5's COCO anchors)")
    _add_strides(parser)


def _add_strides(parser: argparse.ArgumentParser) -> None:
    strides_help = "of the layers, in the model's order (default: the model's, or else 8 16 32...)"
    parser.add_argument("--strides", type=float, nargs="+", metavar="PX", help=strides_help)


def _add_plain(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--plain", action="store_true", help="fit without strides, and assign to layers by area")


def _add_min_bpr(parser: argparse.ArgumentParser, default: float | None) -> None:
    parser.add_argument(
        "--min-bpr", type=_parse_fraction, default=default, metavar="BPR", help=f"BPR to exceed (default: {MIN_BPR})"
    )


def _add_search(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--metric", choices=("ratio", "iou"), help="(default: ratio, or iou for a darknet cfg)")
    weights_help = "give small boxes more weight, or give all classes the same weight"
    parser.add_argument("--weights", type=_parse_weights, metavar="{small,balanced}", help=weights_help)
    parser.add_argument("--seed", type=int, default=0, help="(default: 0)")
    parser.add_argument("--effort", type=int, metavar="N", help="population size factor, from 1 to 64")


def _add_output(parser: argparse.ArgumentParser, *formats: str) -> None:
    parser.add_argument("--format", choices=formats, default=formats[0], help=f"(default: {formats[0]})")
    _add_plot(parser)


def _add_anchor_formats(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", choices=ANCHOR_FORMATS, help="(default: yaml, or darknet for a darknet cfg)")
    units = parser.add_mutually_exclusive_group()
    units.add_argument("--integers", action="store_true", help="print and write integer pixels, and log the error")
    units.add_argument(
        "--cells", type=float, metavar="STRIDE", help="print grid cells of this stride, as YOLOv2 requires"
    )


def _add_plot(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--plot", metavar="FILE", help="save a plot (requires matplotlib)")


def _parse_input_size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d{0,5})(?:[xX,]([1-9]\d{0,5}))?", text)
    if not match:
        raise argparse.ArgumentTypeError(f"must be like 640 or 640x384, got {text!r}")
    size = int(match[1]), int(match[2] or match[1])
    if max(size) < _MIN_INPUT_SIZE:
        raise argparse.ArgumentTypeError(
            f"{text} is too few pixels for a network's input. For anchors in grid cells, fit in pixels and pass the "
            f"stride: --img-size {32 * size[0]}x{32 * size[1]} --cells 32"
        )
    return size


def _parse_fraction(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value <= 1:
        raise argparse.ArgumentTypeError(f"must be from 0 to 1, got {text!r}")
    return value


def _parse_weights(text: str) -> str:
    if text not in ("small", "balanced"):
        raise argparse.ArgumentTypeError(f"must be small or balanced, got {text!r}. Pass a checkpoint as --model")
    return text


def _reject_weights(text: str) -> str:
    raise argparse.ArgumentTypeError(f"pass a checkpoint as --model {text}")
