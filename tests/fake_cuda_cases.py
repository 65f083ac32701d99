"""Public functions on fake CUDA tensors:  python -m tests.fake_cuda_cases"""

import torch

import autoanchor_torch as at
from autoanchor_torch.cli.main import main
from autoanchor_torch.ops import device as devices
from benchmarks.common import generate_street_scenes, make_detector
from tests import fake_cuda
from tests.helpers import generate_matched_sizes, generate_sizes, make_dataset, score_with_oracle

BOXES = 850_000


def record_events(call, *args, **kwargs):
    fake_cuda.events.clear()
    call(*args, **kwargs)
    return list(fake_cuda.events)


def check_refit_uploads_the_boxes_once(dataset, buffer):
    model = make_detector(buffer=buffer).to("cuda")
    events = record_events(at.check_anchors, dataset, model, force=True, device="cuda")
    syncs = [event for event in events if event.sync]
    assert len(syncs) <= 14, syncs
    assert [event[1:] for event in syncs if event.size > BOXES // 2] == [("upload", 2 * BOXES, True)]
    assert ("index_add_" in {event.name for event in events}) != torch.are_deterministic_algorithms_enabled()
    head = model.model[-1]
    anchors = head.anchors.cpu() * head.stride.view(-1, 1, 1)
    assert score_with_oracle(at.load_boxes(generate_street_scenes(500)).wh, anchors).bpr > 0.99


def check_passing_anchors_are_only_read():
    events = record_events(at.check_anchors, make_dataset(generate_matched_sizes(500)), make_detector().to("cuda"))
    assert [(event.sync, event.size) for event in events if event.name != "detach"] == [("download", 18)]


def check_device_selection():
    dataset, wh = make_dataset(generate_sizes(500)), generate_sizes(500)
    calls = [
        lambda **device: at.check_anchors(dataset, make_detector(), force=True, **device),
        lambda **device: at.kmean_anchors(dataset, **device),
        lambda **device: at.fit_anchors(wh, weights=wh[:, 0], **device),
        lambda **device: at.evolve_anchors(wh, wh[:9], **device),
        lambda **device: at.fit_model(wh[:40], **device),
    ]
    for call in calls:
        assert not record_events(call)
        assert record_events(call, device="cuda")
    assert not record_events(main, ["demo"])
    assert at.fit_anchors(wh.to("cuda")).anchors.is_cuda

    def moves_only_anchors(**device):
        events = record_events(at.check_anchors, dataset, make_detector().to("cuda"), force=True, **device)
        return max(event.size for event in events) == 18

    assert moves_only_anchors()

    devices.MIN_BOXES_FOR_CUDA = len(wh)
    assert not moves_only_anchors()
    assert moves_only_anchors(device="cpu")
    assert devices.select_search_device(None, wh.device, len(wh), model_device=torch.device("cuda:0")).index == 0
    assert record_events(at.kmean_anchors, dataset)
    assert record_events(at.fit_anchors, wh)
    assert not at.fit_anchors(wh).anchors.is_cuda
    assert not record_events(at.fit_anchors, wh[1:])


if __name__ == "__main__":
    large = generate_street_scenes(BOXES)
    fake_cuda.install()
    at.fit_anchors(generate_sizes(100), device="cuda")  # uploads the constants
    for deterministic in True, False:
        torch._C._set_deterministic_algorithms(deterministic)  # the public call imports the compiler
        check_refit_uploads_the_boxes_once(large, buffer=deterministic)
    check_passing_anchors_are_only_read()
    check_device_selection()
    print("passed")
