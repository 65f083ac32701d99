"""The metrics of `FitReport` against reference implementations, and the boundary of each line of advice."""

import json
import re
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import autoanchor_torch as at
from autoanchor_torch.diagnostics.verdict import Finding
from autoanchor_torch.fitting.hyperparameters import resolve_hyp
from autoanchor_torch.ops.layers import COCO_ANCHORS
from benchmarks.common import make_detector
from tests.helpers import generate_matched_sizes, generate_sizes, make_dataset, score_pair, write_file, write_yolo
from tests.report_fixtures import build_scattered_dataset, write_dataset

COCO = torch.tensor(COCO_ANCHORS).float()
PAIRS = [(stride, anchor) for stride, layer in zip((8, 16, 32), COCO_ANCHORS) for anchor in layer]
few_examples = settings(max_examples=15, deadline=None, derandomize=True)


def passes_filter(box, max_aspect=100):
    return min(box) > 2 and max(box) / min(box) < max_aspect


@pytest.mark.slow
@few_examples
@given(st.integers(0, 999), st.floats(0.5, 6), st.sampled_from([100, 1000]))
def test_suggested_img_size_is_the_minimum_that_passes_the_filter(seed, low, max_aspect):
    wh = generate_sizes(1000, seed, low, 90 * low).double().numpy()
    wh[: seed % 8] = 600, 5
    report = at.check_fit(wh, COCO, max_aspect=max_aspect)

    def count_passing(size):
        return sum(passes_filter(box * size / 640, max_aspect) for box in wh)

    assert report.dropped == pytest.approx(1 - count_passing(640) / 1000)
    assert report.suggested_img_size == next(size for size in range(32, 9999, 32) if count_passing(size) >= 990)


@pytest.mark.slow
@few_examples
@given(st.integers(0, 999), st.sampled_from([0, 0.2, 0.5, 0.9]))
def test_seldom_trained_lists_labels_that_fail_at_most_scales(seed, scale):
    wh = generate_sizes(60, seed, 1, 640).numpy()
    listed = set(at.check_fit(wh, COCO, hyp={"scale": scale}).seldom_trained.tolist())
    for index, box in enumerate(wh):
        sizes = box * np.linspace(1 - scale, 1 + scale, 61)[:, None]
        fraction = np.mean(
            [passes_filter(size) and any(score_pair(size, a) > 0.25 for _, a in PAIRS) for size in sizes.tolist()]
        )
        assert abs(fraction - 0.5) < 0.08 or (index in listed) == (fraction < 0.5)


@pytest.mark.slow
@few_examples
@given(st.integers(0, 999), st.sampled_from([0.03, 0.1]))
def test_crowded_lists_labels_that_share_every_slot(seed, spread):
    boxes = at.load_boxes(build_scattered_dataset(generate_sizes(120, seed, 3, 150), 40, seed, spread))

    def list_slots(image, centre, box):
        for stride, anchor in PAIRS:
            x, y = (position / stride for position in centre)
            if score_pair(box, anchor) > 0.25:
                for across, down in (0, 0), (0.5 if x % 1 > 0.5 else -0.5, 0), (0, 0.5 if y % 1 > 0.5 else -0.5):
                    yield image, anchor, int(x + across), int(y + down)

    assigned = [list(list_slots(*box)) for box in zip(boxes.image.tolist(), boxes.centres.tolist(), boxes.wh.tolist())]
    counts = Counter(slot for own in assigned for slot in own)
    expected = [index for index, own in enumerate(assigned) if own and all(counts[slot] > 1 for slot in own)]
    assert expected
    assert at.check_fit(boxes, COCO).crowded.tolist() == expected


def test_crowded_finds_collisions_in_every_block_of_images():
    dataset = build_scattered_dataset(generate_matched_sizes(20_000), 2)
    for image in 3, 4095, 4096, 9999:
        dataset.labels[image][1] = dataset.labels[image][0]
    assert {6, 7, 8190, 8191, 8192, 8193, 19998, 19999} <= set(
        at.check_fit(at.load_boxes(dataset), COCO).crowded.tolist()
    )


def test_served_counts_each_label_on_one_layer():
    wh = generate_sizes(400).tolist()

    def get_best_stride(box):
        matches = [(stride <= max(8, min(box)), score_pair(box, anchor), stride) for stride, anchor in PAIRS]
        return max((match for match in matches if match[1] > 0.25), default=[None])[-1]

    counts, report = Counter(map(get_best_stride, wh)), at.check_fit(wh, COCO)
    assert report.served == pytest.approx([counts[stride] / 400 for stride in (8, 16, 32)])
    assert report.under_a_cell == pytest.approx(np.mean(np.min(wh, 1) < 8))
    assert at.check_fit([[60, 60]], [[[50, 50]]] * 3, strides=(32, 8, 16)).served == [0, 1, 0]


def test_undecodable_lists_labels_over_4_times_their_anchors():
    wh, anchors = [[30, 30], [45, 30], [2.5, 2.5], [70, 70]], [[10, 10]]
    report = at.check_fit(wh, anchors, hyp={"anchor_t": 6}, min_bpr=0.5)
    assert report.undecodable.tolist() == [1]
    assert "25% of the labels are over 4 times" in report.advice()[1]
    assert not len(at.check_fit(wh, anchors).undecodable)


def test_training_bpr_without_cropping_is_the_fraction_of_matching_scales():
    hyp = {"scale": 0.9, "mosaic": 0, "translate": 0}
    boxes = at.load_boxes(make_dataset([[40, 40]]))  # 4 to 76 px, of which a 100 px anchor matches those over 25
    assert at.check_fit(boxes, [[100, 100]], hyp=hyp).training_bpr == pytest.approx(51 / 72, abs=0.01)


def test_dropped_excludes_thin_labels_under_rotation():
    assert at.check_fit([[300, 1.5]], COCO).dropped == 1
    assert at.check_fit([[300, 1.5]], COCO, hyp={"degrees": 20}).dropped == 0


def test_check_fails_if_a_fifth_of_the_labels_is_dropped(tmp_path, run, log):
    wh = np.vstack([generate_matched_sizes(80), [[1.5, 4]] * 20])
    data, model = write_dataset(tmp_path, wh), tmp_path / "model.yaml"
    write_file(model, at.format_anchors(at.fit_model(wh).anchors))
    result = json.loads(run("check", data, "--model", model, "--format", "json", status=1).out)
    assert (result["bpr"], result["dropped"], result["suggested_img_size"], result["good"]) == (1, 0.2, 864, False)
    assert [label["row"] for label in result["seldom_trained"]] == list(range(81, 101))
    verdict, first, *_ = result["advice"]
    assert "drops 20%" in verdict
    assert re.search("20%.*At 864 px", first)
    assert run("check", data, "--model", model, status=1).out.startswith(verdict)
    run("check", data, "--model", model, "--img-size", 864)


def test_check_anchors_counts_small_labels_in_a_periodic_dataset(log):
    wh = generate_matched_sizes(200_000)
    wh[np.arange(len(wh)) // 1000 % 2 == 1] = 5  # every other image
    at.check_anchors(build_scattered_dataset(wh, 1000), make_detector())
    assert "50% of the labels with a side shorter than the finest stride" in log.text


def test_check_anchors_accepts_background_images_and_reversed_shapes(log):
    rows = np.tile([0, 0.5, 0.5, 0.1, 0.1], (10, 1))
    at.check_anchors(
        SimpleNamespace(labels=[rows[:0], rows] * 500, shapes=np.full((1000, 2), 640)[:, ::-1]), make_detector()
    )
    assert "good fit" in log.text
    assert "WARNING" not in log.text


def test_check_anchors_warns_if_a_fifth_of_the_labels_is_dropped(log):
    at.check_anchors(
        make_dataset([[30, 30]] * 40 + [[1.5, 4]] * 10, [0] * 40 + [7] * 10),
        make_detector([[[2, 4]], [[30, 30]], [[90, 90]]]),
        thr=3,
    )
    assert "good fit" not in log.text
    assert "augmentation drops 20%" in log.text


@pytest.mark.parametrize(
    "box, hyp, cause",
    [
        ([40, 40], {"scale": 0.9, "mosaic": 0}, "because random scaling"),
        ([40, 4.4], {"scale": 0, "degrees": 45}, "because rotation"),
        ([400, 40], {"scale": 0}, "because the image border"),
    ],
)
def test_advice_names_the_cause_of_unmatched_targets(box, hyp, cause):
    assert re.search(cause, "\n".join(at.check_fit([box], [box], hyp=hyp).advice()))


def test_training_bpr_of_a_centered_box_falls_only_with_mosaic():
    boxes = at.load_boxes(make_dataset([[200, 200]]))
    bpr = [at.check_fit(boxes, [[200, 200]], hyp={"scale": 0, "mosaic": mosaic}).training_bpr for mosaic in (0, 1)]
    assert bpr[0] == 1 > bpr[1] + 0.05


def test_check_fit_warns_of_boxes_at_another_size_than_the_model(log):
    at.check_fit(at.load_boxes(make_dataset([[30, 30]]), 320), at.ModelAnchors(COCO, img_size=(640, 640)))
    assert "loaded at 320 px" in log.text


@pytest.mark.parametrize(
    "text, expected",
    [
        ("lr0: 0.01\nmixup: 0\ncopy_paste: 0\nanchor_t: 3  # tight", (3, 100, (0.5, 1.5), False)),
        ("\ufefflr0: 0.01\r\nmixup: 0\r\nscale: 9e-1\r\n", (4, 20, (0.1, 1.9), False)),
        ("scale: 0.9\npaste_in: 0.15\nanchors: 3.44", (4, 20, (0.1, 2), True)),
        ("scale: 0\nanchors: 0", (4, 100, (1, 1), False)),
    ],
)
def test_resolve_hyp_reads_a_file(tmp_path, text, expected):
    hyp = resolve_hyp(write_file(tmp_path / "hyp.yaml", text))
    assert (hyp.anchor_t, hyp.max_aspect, tuple(round(s, 6) for s in hyp.scales), hyp.discards_anchors) == expected


@pytest.mark.parametrize(
    "text, message",
    [("train: images", "hyperparameter"), ("scale: 0,5", "scale in"), ("anchor_t: 0.25", "above 1")],
)
def test_check_fit_rejects_invalid_hyperparameters(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        at.check_fit([[9, 9]], COCO, hyp=write_file(tmp_path / "hyp.yaml", text))


def test_check_anchors_uses_the_augmentation_of_the_dataset(log):
    assert resolve_hyp(dataset=SimpleNamespace(hyp={"scale": [0.5, 2]}, rect=True, mosaic=False)).mosaic == 0
    dataset = make_dataset([[500, 4]] * 9)
    dataset.augment = False
    at.check_anchors(dataset, make_detector())
    assert "augmentation drops" not in log.text


def test_fit_warns_that_hyp_anchors_discard_the_written_ones(tmp_path, run, log):
    data, model = (
        write_dataset(tmp_path, [[500, 9], [20, 20]]),
        write_file(tmp_path / "m.yaml", at.format_anchors(COCO)),
    )
    run("fit", data, "--model", model, "--write", "--hyp", write_file(tmp_path / "hyp.yaml", "anchors: 3"))
    assert f"--cfg {model}" in log.text
    assert "`anchors:` in the hyperparameters" in log.text


def test_check_takes_defaults_from_a_checkpoint(tmp_path, run):
    model, data = make_detector(), write_dataset(tmp_path, [[90, 90], [600, 40]])
    model.hyp = {"anchor_t": 2.0, "anchors": 3}
    torch.save({"model": model, "opt": {"imgsz": 320}}, tmp_path / "best.pt")

    def run_check(*options, status):
        return json.loads(
            run("check", data, "--model", tmp_path / "best.pt", "--format", "json", *options, status=status).out
        )

    own = run_check(status=1)
    assert [label["wh"] for label in own["unmatched"]] == [[300, 20]]
    assert "discard" not in str(own["advice"])
    assert run_check("--thr", 12, status=0)["bpr"] == 1
    assert run_check("--img-size", 640, status=1)["unmatched"][0]["wh"] == [600, 40]


def test_repr_equals_the_output_of_the_command(tmp_path, run):
    data = write_dataset(tmp_path, generate_matched_sizes(40))
    boxes = at.load_boxes(data)
    assert repr(at.check_fit(boxes, COCO)) == run("check", data).out.partition("\n\nFirst ")[0]
    assert at.format_anchors(at.fit_model(boxes).anchors, strides=(8, 16, 32)) in repr(at.fit_model(boxes))


def build_report(rows, anchors=COCO, native_size=640, cls=0, **options):
    """Return the report on (count, width, height) `rows`, with one label per image."""
    wh = np.repeat([row[1:] for row in rows], [row[0] for row in rows], 0)
    dataset = make_dataset(wh, cls, per_image=1)
    dataset.shapes[:] = native_size
    return at.check_fit(at.load_boxes(dataset), anchors, **options)


def has_advice(report, text):
    return any(text in line for line in report.advice()[1:])


@pytest.mark.parametrize(
    "rows, native_size, expected",
    [
        ([(990, 30, 30), (10, 1.5, 4)], 1920, 640),  # 1% is dropped
        ([(989, 30, 30), (11, 1.5, 4)], 1920, 864),
        ([(989, 30, 30), (11, 1.5, 4)], 700, 704),
        ([(989, 30, 30), (11, 1.5, 4)], 640, 640),  # the images are never enlarged
        ([(900, 30, 30), (100, 0.5, 4)], 1920, 1280),  # the maximum
        ([(979, 30, 30), (20, 500, 4), (1, 1.5, 4)], 1920, 640),  # no size keeps thin labels
        ([(750, 30, 30), (250, 5, 5)], 1920, 640),  # 25% are under a cell
        ([(749, 30, 30), (251, 5, 5)], 1920, 1024),
        ([(749, 30, 30), (251, 5, 5)], 800, 800),
        ([(749, 30, 30), (251, 5, 5)], 640, 640),
        ([(100, 90, 90)], 200, 640),
    ],
)
def test_recommendation_follows_the_labels_and_the_native_size(rows, native_size, expected):
    report = build_report(rows, native_size=native_size)
    result = report.to_dict()
    assert (result["recommended_img_size"], result["recommended_p2"]) == (expected, False)
    assert ("input_size" in get_levels(report)) == (expected != 640)


@pytest.mark.slow
@pytest.mark.parametrize("native_size", [1000, 1280, 1920])
def test_recommendation_is_final_for_labels_of_integer_pixels(native_size):
    for side in range(1, 24):
        for count in 2, 30:  # these decide the filter's criterion, or both
            sides = np.repeat([side, 90], [count, 100 - count]) * 640 / native_size
            dataset = build_scattered_dataset(np.stack([sides, sides], 1), native_size=native_size)
            size = at.check_fit(dataset, COCO).recommended_img_size
            assert at.check_fit(dataset, COCO, img_size=size).recommended_img_size == size


@pytest.mark.parametrize(
    "small_side, reason", [(1.9, "46% of the labels with a side shorter.* 1024"), (1.1, "3.0% .* too small.* 1184")]
)
def test_recommendation_names_the_criterion_that_determines_the_size(small_side, reason):
    report = build_report([(54, 30, 30), (43, 5, 5), (3, small_side, 4)], native_size=1920)
    (message,) = report.recommendation.reasons
    assert re.search(reason, message)


def test_check_anchors_logs_the_recommendation_of_check_fit_and_sweep_anchors(log):
    dataset = build_scattered_dataset(np.vstack([generate_sizes(970, low=4, high=9), [[1.9, 5]] * 15]))
    model, boxes = make_detector(), at.load_boxes(dataset)
    for _ in "refit", "pass":
        log.clear()
        at.check_anchors(dataset, model)
        lines = at.check_fit(boxes, model).recommendation.reasons
        assert len(lines) == 1
        assert all(line in log.text for line in lines)
    assert at.sweep_anchors(boxes, [9], gen=0).reasons[1:] == lines


@pytest.mark.parametrize("count, expected", [(100, True), (101, False)])
def test_good_allows_10_percent_dropped(count, expected):
    assert build_report([(1000 - count, 9, 9), (count, 1.5, 4)], [[3, 5]]).good == expected


@pytest.mark.parametrize("count, expected", [(1, False), (2, True)])
def test_advice_reports_over_0_1_percent_thin_labels(count, expected):
    assert has_advice(build_report([(1000 - count, 30, 30), (count, 500, 4)]), "aspect ratio") == expected


@pytest.mark.parametrize("count, expected", [(5, False), (15, True)])
def test_advice_reports_over_1_percent_unmatched_targets(count, expected):
    report = build_report([(1000 - count, 30, 30), (count, 300, 8)], hyp={"scale": 0, "mosaic": 0, "translate": 0})
    assert has_advice(report, "after augmentation") == expected


def test_check_anchors_reports_unmatched_targets_after_a_refit(log):
    dataset = make_dataset([[40, 40]] * 20)
    dataset.hyp = {"scale": 0.9, "anchor_t": 1.5}
    at.check_anchors(dataset, make_detector([[[200, 200]]], (8,)))
    assert "of the targets match no anchor after augmentation" in log.text


@pytest.mark.parametrize("count, expected", [(9, True), (11, False)])
def test_advice_verdict_is_good_from_a_training_bpr_of_0_9(count, expected):
    hyp = {"scale": 0, "mosaic": 0, "translate": 0}
    report = build_report([(100 - count, 30, 30), (count, 300, 8)], hyp=hyp, min_bpr=0.5)
    assert report.advice()[0].startswith("Good fit") == expected


@pytest.mark.parametrize("total, dropped, expected", [(10, 6, True), (10, 5, False), (9, 9, False)])
def test_advice_names_a_class_of_10_that_is_mostly_dropped(total, dropped, expected):
    cls = [0] * (100 - total) + [7] * total
    report = build_report([(100 - dropped, 9, 9), (dropped, 1.5, 4)], [[3, 5]], cls=cls)
    assert has_advice(report, "class 7") == expected


@pytest.mark.parametrize("pairs, hyp, expected", [(5, {}, False), (6, {}, True), (6, {"loss_ota": 1}, False)])
def test_advice_reports_over_1_percent_collisions_except_for_ota(pairs, hyp, expected):
    dataset = make_dataset([[30, 30]] * (1000 - pairs), per_image=1)
    dataset.labels[:pairs] = [rows.repeat(2, 0) for rows in dataset.labels[:pairs]]
    assert has_advice(at.check_fit(at.load_boxes(dataset), COCO, hyp={"scale": 0.5, **hyp}), "compete") == expected


@pytest.mark.parametrize(
    "fine, coarse, expected", [(128, 16, [[], []]), (129, 16, [[[129, 129]], []]), (128, 15, [[], [[15, 15]]])]
)
def test_far_anchors_are_outside_1_to_16_strides(fine, coarse, expected):
    report = build_report([(9, 40, 40)], [[[fine, fine]], [[coarse, coarse]]], strides=(8, 16))
    assert [layer["far_anchors"] for layer in report.to_dict()["layers"]] == expected


def test_check_fit_accepts_an_array_as_img_size_and_copies_its_input():
    wh = np.full((9, 2), 30, np.float32)
    report = at.check_fit(wh, COCO, img_size=np.array([640, 384]))
    wh[:] = 1
    assert report.boxes.input_size == (640, 384)
    assert isinstance(report.overall, at.AnchorScores)
    assert isinstance(report.overall.bpr, float)
    assert report.overall.bpr == 1


def test_advice_runs_no_search_in_a_passing_check_anchors_or_for_resolved_labels(monkeypatch, log):
    monkeypatch.setattr("autoanchor_torch.fitting.refit.run_search", None)
    at.check_anchors(make_dataset([[200, 10]] * 20), make_detector([[[9, 9]], [[40, 40]], [[200, 10]]]))
    assert "Only 0% of the labels" in log.text
    assert at.check_fit(generate_sizes(99, low=3.5, high=30), COCO).hint is None


def test_hint_states_the_gain_of_a_refit():
    report = at.check_fit([[200, 10]] * 20, [[[9, 9]] * 3, [[40, 40]] * 3, [[200, 10]] * 3])
    assert re.fullmatch("Only 0% .* about 100%.", report.hint)


def test_advice_verdict_names_the_bpr_threshold_that_is_missed():
    assert "BPR is 0.9000, not above 0.98" in build_report([(9, 30, 30), (1, 300, 8)]).advice()[0]


def test_to_text_has_at_most_25_lines_for_one_class_with_every_finding(monkeypatch):
    findings = [Finding("code", 0, f"finding {index}") for index in range(11)]
    monkeypatch.setattr("autoanchor_torch.diagnostics.report.list_findings", lambda *_: findings)
    report = build_report([(99, 30, 30), (1, 2, 2)], [[[8 << layer] * 2] for layer in range(7)])
    text = report.to_text(plan="Next:\n  fit\n  train")
    assert len(text.splitlines()) == 25
    assert "8 more findings" in text
    assert "finding 10" in report.to_text(limit=1)


def get_levels(report):
    return {finding["code"]: finding["level"] for finding in report.to_dict()["findings"]}


@pytest.mark.parametrize(
    "rows, anchors, expected",
    [
        ([(100, 30, 30)], COCO, {"good_fit": "info"}),
        ([(9, 30, 30), (1, 300, 8)], COCO, {"poor_fit": "error"}),
        ([(100, 30, 30)], COCO * 0, {"placeholder_anchors": "error"}),
        ([(80, 30, 30), (20, 500, 4)], COCO, {"dropped_labels": "error", "poor_fit": "error", "thin_labels": "info"}),
    ],
)
def test_findings_have_a_code_and_a_level_and_an_error_fails_the_check(rows, anchors, expected):
    report = build_report(rows, anchors)
    assert get_levels(report) == expected
    assert report.good == ("error" not in expected.values())
    assert [finding["message"] for finding in report.to_dict()["findings"]] == report.advice()


@pytest.mark.parametrize(
    "total, unmatched, expected", [(100, 11, True), (100, 9, False), (10, 3, True), (10, 2, False), (9, 4, False)]
)
def test_advice_names_a_class_whose_bpr_is_10_points_below_the_rest(total, unmatched, expected):
    report = build_report([(1000 - unmatched, 30, 30), (unmatched, 300, 8)], cls=[0] * (1000 - total) + [7] * total)
    assert report.good
    assert has_advice(report, f"class 7 ({1 - unmatched / total:.4f})") == expected


@pytest.mark.parametrize("matched_count", [100, 2000])  # BPR fails too, or only the class does
def test_advice_names_a_mostly_unmatched_class_once(matched_count):
    report = build_report([(matched_count, 30, 30), (12, 300, 11)], cls=np.repeat([0, 7], [matched_count, 12]))
    assert sum("class 7" in line for line in report.advice()) == 1


@pytest.mark.parametrize("native_size, expected", [(640, True), (1920, False)])
def test_advice_explains_why_the_size_that_keeps_small_labels_is_not_recommended(native_size, expected):
    report = build_report([(95, 30, 30), (5, 1.5, 4)], native_size=native_size)
    assert has_advice(report, "At 864 px")
    assert has_advice(report, "stops at the images' native size") == expected


def test_to_text_states_that_resolved_excludes_labels_of_2_px():
    report = build_report([(95, 30, 30), (5, 1.5, 4)])
    assert (report.overall.bpr, report.resolved) == (0.95, 1)
    assert "100% of the labels over 2 px match" in report.to_text()


def test_check_fails_for_a_class_at_which_yolov5_stops(tmp_path, run):
    data = write_yolo(tmp_path, "0 .5 .5 .1 .1\n1 .3 .3 .1 .1", extra="names: [a]")
    result = json.loads(run("check", data, "--format", "json", status=1).out)
    assert [finding["code"] for finding in result["findings"]] == ["class_out_of_range"]
    assert "0.txt:2" in result["advice"][0]
    assert result["commands"] == []
    run("check", data, "--single-cls")


@pytest.mark.parametrize("valid_count, level, status", [(18, "warning", 0), (17, "error", 1)])
def test_check_fails_if_yolov5_discards_over_10_percent_of_the_labels(tmp_path, run, valid_count, level, status):
    data = write_yolo(tmp_path, *["0 .5 .5 .1 .1"] * valid_count, "0 .5 .5 .1 .1\n0 -1 .5 .1 .1", extra="names: [a]")
    result = json.loads(run("check", data, "--format", "json", status=status).out)
    finding = result["findings"][-1]
    assert (finding["code"], finding["level"], result["discarded_images"]) == ("discarded_labels", level, 1)
    assert re.search(f"2 of {valid_count + 2} labels.*1 of {valid_count + 1} images.*txt:2", finding["message"])
    assert result["advice"][0].startswith("Good fit") == (status == 0)


def test_check_prints_one_count_of_the_labels_under_3_px(tmp_path, run, log):
    wh = np.vstack([generate_matched_sizes(900), [[1.5, 4]] * 3, [[2.5, 9]] * 4])
    assert "side under 3 px: 7)" in run("check", write_dataset(tmp_path, wh)).out
    assert "7 of 907 labels are <3 pixels" in log.text
