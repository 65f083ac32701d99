"""The paired trainer's self-check: its correctness and throughput on one device, on synthetic batches."""

import time

import torch

from benchmarks.training import paired_data, paired_step, paired_validation, stock_run
from benchmarks.training.paired_step import PairedTrainer, StepSettings
from benchmarks.training.stock_run import BATCH_SIZE

ARM_COUNT = 3
CLASS_COUNT = 10
TARGET_COUNT = 1000
MEASUREMENT_DURATION = 0.7  # seconds
MAX_REPLAY_ERROR = 0.2  # atomic additions are not deterministic, and float16 rounding alone causes errors of 0.06


def generate_targets(count, batch_size, class_count):
    indices = [torch.randint(bound, (count, 1)) for bound in (batch_size, class_count)]
    return torch.cat([*indices, torch.rand(count, 2), torch.rand(count, 2).square() * 0.4 + 0.01], 1)


def generate_batch(input_size):
    images = torch.randint(256, (BATCH_SIZE, 3, input_size // 8, input_size // 8), dtype=torch.uint8)
    images = images.repeat_interleave(8, 2).repeat_interleave(8, 3)
    return images, generate_targets(TARGET_COUNT, BATCH_SIZE, CLASS_COUNT)


def check_loss(device, class_count=CLASS_COUNT, target_count=60, head="stock"):
    """Assert that DetectionLoss on `device` has the value and gradient of yolov5's ComputeLoss on the CPU."""
    from yolov5.utils.loss import ComputeLoss

    model = paired_data.build_model(class_count, None, seed=0, head=head)
    grid_sizes = [128 // int(stride) for stride in model.stride]
    hyp = stock_run.read_stock_hyp()
    model.hyp = {**hyp, **{name: hyp[name] * 3 / len(grid_sizes) for name in ("box", "cls", "obj")}}  # as in train.py
    anchors = model.model[-1].anchors.uniform_(0.5, 4.5)
    outputs = [torch.randn(2, 3, size, size, 5 + class_count, requires_grad=True) for size in grid_sizes]
    targets = generate_targets(target_count, 2, class_count)
    expected = ComputeLoss(model)(outputs, targets)[0][0]
    padded_targets = torch.cat([targets, torch.tensor([paired_step.PADDING_TARGET] * 9)]).to(device)
    compute_loss = paired_step.DetectionLoss(anchors.to(device), grid_sizes, 2, hyp)
    actual = compute_loss([output.to(device) for output in outputs], padded_targets).cpu()
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)
    gradients = [torch.autograd.grad(loss, outputs) for loss in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-6)


def check_replay(trainer, hyp, batches):
    """Assert that the arms of a new `trainer` change their weights as an eager arm does, and return the max error."""
    reference = paired_step.Arm(trainer.arms[0].initial_model, hyp, trainer.inputs)
    initial_weights = reference.weights.clone()
    for step, batch in enumerate(batches, 1):
        trainer.run_step(*batch, StepSettings(0.01, 0.01, 0.9, 0.5, is_update=step == len(batches)))
        reference.run_step()
    assert reference.count_overflows() < len(batches), "the gradient is non-finite at every step"
    expected = reference.ema_weights - initial_weights
    errors = [float((arm.ema_weights - reference.ema_weights).norm() / expected.norm()) for arm in trainer.arms]
    assert all(error < MAX_REPLAY_ERROR for error in errors), f"relative errors against an eager step: {errors}"
    return max(errors)


def check_validation(arm, batch):
    images, targets = batch
    shapes = [(images.shape[2:], ((1, 1), (0, 0)))] * 2
    candidates = paired_validation.predict_candidates(arm.export_ema_model(), [images[:2].to(arm.weights.device)])
    batches = [(images[:2], targets[targets[:, 0] < 2], ["synthetic.jpg"] * 2, shapes)]
    paired_validation.compute_map(candidates, batches, {index: str(index) for index in range(CLASS_COUNT)})


def measure_throughput(trainer, batch):
    """Return the images per second, summed over the arms."""
    start = time.perf_counter()
    step_count = 0
    while time.perf_counter() - start < MEASUREMENT_DURATION:
        trainer.run_step(*batch, StepSettings(1e-4, 1e-4, 0.9, 0.5, is_update=True))
        step_count += 1
    trainer.get_losses()
    return step_count * BATCH_SIZE * len(trainer.arms) / (time.perf_counter() - start)


def run_self_check(device, input_size, weights_path):
    """Check the loss, the training step and validation on `device`, and print the throughput."""
    check_loss(device)
    hyp = stock_run.read_stock_hyp()
    models = [paired_data.build_model(CLASS_COUNT, weights_path, 0)] * ARM_COUNT
    trainer = PairedTrainer(models, hyp, input_size=input_size, target_capacity=2 * TARGET_COUNT, device=device)
    batches = [generate_batch(input_size) for _ in range(6)]
    replay_error = check_replay(trainer, hyp, batches)
    check_validation(trainer.arms[0], batches[0])
    print(f"loss, gradient and validation pass; replay error {replay_error:.1e}")
    print(f"{measure_throughput(trainer, batches[0]):.0f} images/s over {ARM_COUNT} arms")
