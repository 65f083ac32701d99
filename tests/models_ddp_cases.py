"""Two DDP ranks, of which the first writes anchors. Each saves its anchors and error by case.

python -m tests.models_ddp_cases OUTPUT_DIRECTORY
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from autoanchor_torch import write_anchors
from autoanchor_torch.models.head import Head

CASES = (
    *("buffer", "buffer, wrapped", "buffer, wrapped, no broadcast", "parameter", "parameter, wrapped"),
    *("attribute", "attribute, unchanged", "attribute, every rank"),
)


class Detector(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))
        anchors = torch.tensor([[1.0, 2]])
        if "buffer" in case:
            self.register_buffer("anchor_grid", anchors)
        else:
            self.anchor_grid = nn.Parameter(anchors) if "parameter" in case else anchors

    def forward(self, _):
        return self.weight * self.anchor_grid


def run_case(case, rank):
    model = Detector(case)
    if "wrapped" in case:
        model = DistributedDataParallel(model, broadcast_buffers="no broadcast" not in case)
    anchors = torch.tensor([[[1, 2] if "unchanged" in case else [3, 4]]])
    message = ""
    try:
        if "every rank" in case:
            write_anchors(model, anchors)
        elif rank == 0:
            Head(model).set_anchors(anchors)
    except ValueError as error:
        message = str(error)
    if "wrapped" not in case:
        model = DistributedDataParallel(model)
    return model(0).tolist(), message


def run_rank(rank, directory):
    dist.init_process_group("gloo", init_method=f"file://{directory}/store", rank=rank, world_size=2)
    torch.save({case: run_case(case, rank) for case in CASES}, f"{directory}/{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.multiprocessing.start_processes(run_rank, (sys.argv[1],), nprocs=2, start_method="fork")
