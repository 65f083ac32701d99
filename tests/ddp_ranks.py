"""One rank of a patched DDP run that starts from placeholder anchors. Only rank 0 calls `check_anchors`.

torchrun -m autoanchor_torch run -m tests.ddp_ranks OUTPUT_DIRECTORY
"""

import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from utils.autoanchor import check_anchors

from tests.helpers import make_dataset
from tests.yolov5_fixtures import PLACEHOLDERS, THIN, build_trainable_detector, train_one_step

dist.init_process_group("gloo")
for check_time in "before_wrapping", "after_wrapping", "never":
    model = build_trainable_detector(PLACEHOLDERS, buffer=True)
    wrapped = DistributedDataParallel(model) if check_time == "after_wrapping" else model
    if dist.get_rank() == 0 and check_time != "never":
        check_anchors(make_dataset(THIN), wrapped)
    wrapped = wrapped if check_time == "after_wrapping" else DistributedDataParallel(model)
    try:
        train_one_step(wrapped)
        result = model.state_dict()
    except RuntimeError as error:
        result = str(error)
    torch.save(result, f"{sys.argv[1]}/{check_time}{dist.get_rank()}.pt")
dist.barrier()
dist.destroy_process_group()
