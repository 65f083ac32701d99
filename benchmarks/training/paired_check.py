"""The paired trainer's self-check: the correctness and throughput of each execution option, on synthetic batches."""

import multiprocessing
import tempfile
import time
import traceback
from pathlib import Path

import torch

from benchmarks.training import paired_data, paired_step, paired_validation, stock_run
from benchmarks.training.paired_step import PairedTrainer, StepSettings
from benchmarks.training.stock_run import BATCH_SIZE

ARM_COUNT, CLASS_COUNT, TARGET_COUNT = 3, 10, 1000
SETUP_TIMEOUT, MEASUREMENT_TIMEOUT, MEASUREMENT_DURATION = 75, 10, 0.7  # seconds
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


def check_fused_norm(device, shape):
    """Assert that FusedBatchNormSiLU in float16 has the output, gradients and statistics of torch's in float32."""
    from benchmarks.training.fused_norm import FusedBatchNormSiLU

    batch_size, channel_count, height, width = shape
    values = torch.randn(batch_size, height, width, 2 * channel_count, device=device).half().permute(0, 3, 1, 2)
    x, output_gradient = values[:, :channel_count] * 2 + 1, values[:, channel_count:]
    output_gradient += x * 0.5  # correlated with x, and a channel slice as in the backward pass of a concatenation
    fused, reference = (cls(channel_count).to(device) for cls in (FusedBatchNormSiLU, torch.nn.BatchNorm2d))
    for parameter in reference.parameters():
        torch.nn.init.uniform_(parameter, 0.5, 1.5)
    fused.load_state_dict(reference.state_dict())
    x.requires_grad_()
    results = []
    for norm, output in (fused, fused(x)), (reference, torch.nn.functional.silu(reference(x.float())).half()):
        gradients = torch.autograd.grad(output, (x, norm.weight, norm.bias), output_gradient)
        results.append((output, *gradients, norm.running_mean, norm.running_var))
    torch.testing.assert_close(*results, rtol=3e-3, atol=1e-3)


def check_replay(trainer, hyp, batches):
    """Assert that the arms of a new `trainer` change their weights as an eager arm does, and return the max error."""
    reference = paired_step.Arm(trainer.arms[0].initial_model, hyp, trainer.inputs, trainer.execution)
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
    start, step_count = time.perf_counter(), 0
    while time.perf_counter() - start < MEASUREMENT_DURATION:
        trainer.run_step(*batch, StepSettings(1e-4, 1e-4, 0.9, 0.5, is_update=True))
        step_count += 1
    trainer.get_losses()
    return step_count * BATCH_SIZE * len(trainer.arms) / (time.perf_counter() - start)


def check_option(connection, execution, autotune, device, input_size, weights_path):
    """Send the replay error after the checks, then the throughput on request. A string reports an exception."""
    try:
        with tempfile.TemporaryDirectory() as directory:
            paired_data.import_yolov5(Path(directory))
            if device.type == "cuda":
                torch.cuda.set_device(device)
            torch.backends.cudnn.benchmark = autotune
            check_loss(device)
            if execution == "fused":
                for channel_count, side in (16, 160), (32, 80), (64, 40), (128, 20), (256, 20):
                    check_fused_norm(device, (BATCH_SIZE, channel_count, side, side))
            hyp, models = stock_run.read_stock_hyp(), [paired_data.build_model(CLASS_COUNT, weights_path, 0)]
            options = {"input_size": input_size, "target_capacity": 2 * TARGET_COUNT, "execution": execution}
            trainer = PairedTrainer(models * ARM_COUNT, hyp, device=device, **options)
            batches = [generate_batch(input_size) for _ in range(6)]
            replay_error = check_replay(trainer, hyp, batches)
            check_validation(trainer.arms[0], batches[0])
            connection.send(replay_error)
            connection.recv()
            connection.send(measure_throughput(trainer, batches[0]))
    except Exception:
        connection.send(traceback.format_exc(limit=-5)[-1500:])


def receive_result(connection, timeout):
    try:
        return connection.recv() if connection.poll(max(timeout, 0)) else "timeout"
    except (EOFError, OSError):
        return "the process exited without a result"


def find_fastest_option(device, input_size, weights_path):
    """Check each option in a process of its own, and return the fastest (execution, autotune) that passes.

    The processes run their checks concurrently, then measure their throughput one at a time.
    """
    options = [("eager", False)]
    if device.type == "cuda":
        options = [("graph", False), ("streams", False), ("fused", False), ("fused", True)]
    context, start = multiprocessing.get_context("spawn"), time.perf_counter()
    processes, connections, results, throughputs = {}, {}, {}, {}
    for option in options:
        connections[option], child_connection = context.Pipe()
        arguments = child_connection, *option, device, input_size, weights_path
        processes[option] = context.Process(target=check_option, args=arguments, daemon=True)
        processes[option].start()
        child_connection.close()
    for option in options:
        results[option] = receive_result(connections[option], start + SETUP_TIMEOUT - time.perf_counter())
        if isinstance(results[option], str):
            processes[option].kill()
    for option in options:
        result = results[option]
        if not isinstance(result, str):
            connections[option].send("measure")
            result = receive_result(connections[option], MEASUREMENT_TIMEOUT)
        processes[option].kill()
        processes[option].join(MEASUREMENT_TIMEOUT)
        if isinstance(result, str):
            print(f"{format_option(*option)}: FAILED: {result}", flush=True)
        else:
            throughputs[option] = result
            checks = f"loss, gradient and validation pass; replay error {results[option]:.1e}"
            print(f"{format_option(*option)}: {result:.0f} images/s over {ARM_COUNT} arms; {checks}", flush=True)
    if not throughputs:
        raise SystemExit("no execution option passed the self-check")
    fastest = max(throughputs, key=throughputs.get)
    print(f"fastest: {format_option(*fastest)} (self-check: {time.perf_counter() - start:.0f} s)", flush=True)
    return fastest


def format_option(execution, autotune):
    return f"--execution {execution}" + (" --autotune" if autotune else "")
