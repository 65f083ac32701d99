"""The training step of the paired trainer: yolov5's loss, SGD and EMA with static shapes, for capture in a CUDA graph.

Nothing in `Arm.run_step` synchronizes with the host or copies from it: each per-step value is read from `StepInputs`.
"""

import copy
import math
from collections import deque
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.training.stock_run import BATCH_SIZE

INITIAL_LOSS_SCALE = 4096.0
MAX_GRADIENT_NORM = 10.0
OBJECTNESS_GAINS = {3: (4.0, 1.0, 0.4), 4: (4.0, 1.0, 0.25, 0.06)}  # by layer count, then by position
PADDING_TARGET = (-1, 0, 0.5, 0.5, 0.1, 0.1)
MAX_QUEUED_STEPS = 3


class StepSettings(NamedTuple):
    weight_lr: float
    bias_lr: float
    momentum: float
    ema_rate: float
    is_update: bool  # False if the step only accumulates its gradient


class StepInputs(NamedTuple):
    images: torch.Tensor  # (batch, 3, size, size), in the dtype of the convolutions
    targets: torch.Tensor  # (capacity, 6): image index, class, normalized xywh; filled up with PADDING_TARGET
    settings: torch.Tensor  # the fields of StepSettings


def generate_schedule(hyp, epochs, steps_per_epoch, nominal_batch_size):
    """Yield the StepSettings of each step: a linear warm-up, then a linear decay of the learning rate by epoch."""
    warmup_steps = max(round(hyp["warmup_epochs"] * steps_per_epoch), 100)
    last_update = -1
    update_count = 0
    for step in range(epochs * steps_per_epoch):
        lr = hyp["lr0"] * (1 - (1 - hyp["lrf"]) * (step // steps_per_epoch) / epochs)
        start = np.array([0, hyp["warmup_bias_lr"], hyp["warmup_momentum"], 1])
        end = np.array([lr, lr, hyp["momentum"], nominal_batch_size / BATCH_SIZE])
        *optimizer_settings, update_interval = (start + (end - start) * min(step / warmup_steps, 1)).tolist()
        is_update = step - last_update >= round(update_interval)
        if is_update:
            last_update = step
            update_count += 1
        yield StepSettings(*optimizer_settings, 1 - 0.9999 * (1 - math.exp(-update_count / 2000)), is_update)


def compute_ciou(center, size, target_center, target_size, eps=1e-7):
    """Return the complete IoU (Zheng et al., 2020) of boxes whose centers and sizes have shape (..., 2)."""

    def compute_area(sides):  # the backward pass of prod() synchronizes with the host
        return torch.mul(*sides.unbind(-1))

    def compute_angle(sides):
        return torch.div(*sides.unbind(-1)).atan()

    low, high = center - size / 2, center + size / 2
    target_low, target_high = target_center - target_size / 2, target_center + target_size / 2
    intersection = compute_area((high.minimum(target_high) - low.maximum(target_low)).relu())
    iou = intersection / (compute_area(size) + compute_area(target_size) - intersection + eps)
    enclosing_size = high.maximum(target_high) - low.minimum(target_low)
    distance_penalty = (center - target_center).square().sum(-1) / (enclosing_size.square().sum(-1) + eps)
    aspect_penalty = ((compute_angle(size) - compute_angle(target_size)) * (2 / math.pi)).square()
    aspect_weight = (aspect_penalty / (1 - iou + aspect_penalty).clamp_min(eps)).detach()
    return iou - distance_penalty - aspect_weight * aspect_penalty


class DetectionLoss:
    """yolov5's loss for square inputs, as a masked sum over all (layer, neighbor cell, anchor, target) candidates.

    `anchors` is (layers, anchors per layer, 2) in grid units, and `grid_sizes` has one side length per layer.
    """

    def __init__(self, anchors, grid_sizes, batch_size, hyp):
        device, anchor_count = anchors.device, anchors.shape[1]
        self.hyp = hyp
        self.anchor_count = anchor_count
        self.anchors = anchors[:, None, :, None]
        self.anchor_index = torch.arange(anchor_count, device=device).view(-1, 1)
        self.grid_size = torch.tensor(grid_sizes, device=device).view(-1, 1, 1, 1)
        self.cell_offsets = anchors.new_tensor([[0, 0], [-0.5, 0], [0, -0.5], [0.5, 0], [0, 0.5]]).view(5, 1, 1, 2)
        row_counts = self.grid_size.flatten().square() * batch_size * anchor_count
        self.first_row = (row_counts.cumsum(0) - row_counts).view_as(self.grid_size)
        self.gain = batch_size * 3 / len(anchors)  # train.py scales each loss gain to the layer count
        self.objectness_weight = (anchors.new_tensor(OBJECTNESS_GAINS[len(anchors)]) / row_counts).repeat_interleave(
            row_counts
        )

    def assign_targets(self, targets):
        """Return each candidate's mask, row in the concatenated outputs, center within its cell, and size."""
        image_index, grid_size = targets[:, 0].long(), self.grid_size[..., None]
        center, size = targets[:, 2:4] * grid_size, targets[:, 4:6] * grid_size
        ratio = size / self.anchors
        is_match = (ratio.maximum(1 / ratio).amax(-1) < self.hyp["anchor_t"]) & (image_index >= 0)
        # A neighbor cell is assigned too if it exists and the center is in the half of its own cell nearest to it.
        border_distance = torch.cat([center, grid_size - center], -1).squeeze(1).movedim(-1, 1)
        is_near = (border_distance % 1 < 0.5) & (border_distance > 1)
        mask = torch.cat([is_match, is_match & is_near], 1)
        cell = (center + self.cell_offsets).long().clamp_min(0).minimum(grid_size - 1)
        plane = image_index * self.anchor_count + self.anchor_index
        row = self.first_row + (plane * self.grid_size + cell[..., 1]) * self.grid_size + cell[..., 0]
        return mask, row, center - cell, size

    def __call__(self, outputs, targets):
        predictions = torch.cat([output.flatten(0, -2) for output in outputs]).float()
        mask, row, target_center, target_size = self.assign_targets(targets)
        rank = torch.arange(1, mask.numel() + 1, device=mask.device).view_as(mask)
        # Masked candidates read distinct rows, so that the atomic additions of the backward pass do not contend.
        row = torch.where(mask, row, rank % len(predictions)).flatten()
        selected = predictions.index_select(0, row).view(*mask.shape, -1).masked_fill(~mask[..., None], 0)
        center, size = (selected[..., :4].sigmoid() * 2).chunk(2, -1)
        ciou = compute_ciou(center - 0.5, size.square() * self.anchors, target_center, target_size)
        candidate_loss = self.hyp["box"] * (1 - ciou)
        class_count = predictions.shape[1] - 5
        if class_count > 1:
            logits = selected[..., 5:]
            one_hot = (targets[:, 1:2] == torch.arange(class_count, device=mask.device)).float().expand_as(logits)
            class_loss = F.binary_cross_entropy_with_logits(logits, one_hot, reduction="none").mean(-1)
            candidate_loss = candidate_loss + self.hyp["cls"] * class_loss
        layer_mean_weight = mask / mask.sum((1, 2, 3), keepdim=True).clamp_min(1)

        # If several candidates share a row, the last one sets its objectness, as in a serial indexed assignment.
        last_rank = rank.new_zeros(len(predictions)).scatter_reduce_(0, row, (rank * mask).flatten(), "amax")
        objectness = F.pad(ciou.detach().relu().flatten(), (1, 0)).index_select(0, last_rank)
        row_loss = F.binary_cross_entropy_with_logits(predictions[:, 4], objectness, reduction="none")
        objectness_loss = self.hyp["obj"] * (row_loss * self.objectness_weight).sum()
        return ((candidate_loss * layer_mean_weight).sum() + objectness_loss) * self.gain


def remove_redundant_kernels(model):
    for block in [module for module in model.modules() if hasattr(module, "bn")]:
        block.bn.num_batches_tracked = None  # unused at a fixed momentum
        block.act = nn.SiLU()  # autograd would clone the input of the in-place version


def flatten_tensors(tensors):
    """Concatenate `tensors` into a vector, the 4-D ones in channels-last order."""
    return torch.cat([(t.permute(0, 2, 3, 1) if t.ndim == 4 else t).detach().reshape(-1) for t in tensors])


def bind_tensors(tensors, vector):
    """Make `tensors` views of `vector`, which has the layout of `flatten_tensors`."""
    for tensor, part in zip(tensors, vector.split([tensor.numel() for tensor in tensors])):
        if tensor.ndim == 4:
            tensor.data = part.view(tensor.permute(0, 2, 3, 1).shape).permute(0, 3, 1, 2)
        else:
            tensor.data = part


def group_tensors(model):
    """Return the convolution parameters, the batch norm parameters and the batch norm statistics of `model`."""
    convolutions = [module for module in model.modules() if isinstance(module, nn.Conv2d)]
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    return (
        # The biases have odd sizes and come last, which keeps the weights aligned in a flat vector.
        [module.weight for module in convolutions] + [m.bias for m in convolutions if m.bias is not None],
        [tensor for module in norms for tensor in (module.weight, module.bias)],
        [tensor for module in norms for tensor in (module.running_mean, module.running_var)],
    )


class Arm:
    """A copy of `model` with its Nesterov SGD, loss scale and EMA, each stored as a flat float32 vector.

    The convolutions use a copy of their weights in the dtype of `inputs.images`. That is the arithmetic of autocast,
    with one cast per step instead of one per layer.
    """

    def __init__(self, model, hyp, inputs):
        device = inputs.images.device
        self.inputs = inputs
        self.initial_model = model
        self.model = copy.deepcopy(model).to(device).train().requires_grad_()
        remove_redundant_kernels(self.model)

        self.convolution_parameters, self.norm_parameters, statistics = group_tensors(self.model)
        self.parameters = self.convolution_parameters + self.norm_parameters
        self.weights, self.statistics = flatten_tensors(self.parameters), flatten_tensors(statistics)
        biases = {id(parameter) for name, parameter in self.model.named_parameters() if name.endswith("bias")}
        self.is_bias = flatten_tensors([torch.full_like(p, id(p) in biases) for p in self.parameters])
        self.decay = flatten_tensors([torch.full_like(p, p.ndim == 4) for p in self.parameters]) * hyp["weight_decay"]
        convolution_size = sum(parameter.numel() for parameter in self.convolution_parameters)
        self.convolution_weights = self.weights[:convolution_size].to(inputs.images.dtype, copy=True)
        bind_tensors(self.convolution_parameters, self.convolution_weights)
        bind_tensors(self.norm_parameters, self.weights[convolution_size:])
        bind_tensors(statistics, self.statistics)

        self.gradient, self.velocity = torch.zeros_like(self.weights), torch.zeros_like(self.weights)
        self.ema_weights, self.ema_statistics = self.weights.clone(), self.statistics.clone()
        self.loss_scale = self.weights.new_full((), INITIAL_LOSS_SCALE)
        self.loss = self.weights.new_zeros(())
        grid_sizes = [inputs.images.shape[-1] // int(stride) for stride in model.stride]
        self.compute_loss = DetectionLoss(self.model.model[-1].anchors, grid_sizes, len(inputs.images), hyp)
        self.graph = None

    def run_step(self):
        self.convolution_weights.copy_(self.weights[: len(self.convolution_weights)])
        loss = self.compute_loss(self.model(self.inputs.images), self.inputs.targets)
        gradients = torch.autograd.grad(loss * self.loss_scale, self.parameters)
        count = len(self.convolution_parameters)
        gradient = torch.cat([flatten_tensors(gradients[:count]).float(), flatten_tensors(gradients[count:])])
        self.loss.copy_(loss.detach())
        self.apply_gradient(gradient / self.loss_scale)

    def apply_gradient(self, gradient):
        """Accumulate `gradient`, and update the weights and the EMA if the settings specify an update.

        `gradient` may be modified in place. A non-finite one is discarded and halves the loss scale.
        """
        weight_lr, bias_lr, momentum, ema_rate, is_update = self.inputs.settings.unbind()
        overflowed = ~gradient.sum().isfinite()
        self.loss_scale /= 1 + overflowed.float()
        self.gradient.add_(gradient.nan_to_num_(0, 0, 0).mul_(~overflowed))
        clip_factor = (MAX_GRADIENT_NORM / (self.gradient.norm() + 1e-6)).clamp_max(1)
        direction = (self.gradient * clip_factor).addcmul_(self.decay, self.weights)
        self.velocity.mul_(1 + (momentum - 1) * is_update).addcmul_(direction, is_update)
        lr = (self.is_bias * ((bias_lr - weight_lr) * is_update)).add_(weight_lr * is_update)
        self.weights.addcmul_(direction.addcmul_(self.velocity, momentum), lr, value=-1)
        self.gradient *= 1 - is_update
        self.ema_weights.lerp_(self.weights, ema_rate * is_update)
        self.ema_statistics.lerp_(self.statistics, ema_rate * is_update)

    def capture_graph(self):
        """Capture `run_step` in a CUDA graph, and restore the state that the warm-up steps change."""
        state = [self.weights, self.statistics, self.ema_weights, self.ema_statistics]
        state += [self.gradient, self.velocity, self.loss_scale]
        saved_state = [tensor.clone() for tensor in state]
        self.graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(2):
                self.run_step()
        torch.cuda.synchronize()
        with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
            self.run_step()
        for tensor, saved in zip(state, saved_state):
            tensor.copy_(saved)
        torch.cuda.synchronize()

    def count_overflows(self):
        return round(math.log2(INITIAL_LOSS_SCALE / max(float(self.loss_scale), 1e-45)))

    def export_ema_model(self):
        """Return a model with the EMA weights that shares no memory with this arm."""
        model = copy.deepcopy(self.initial_model).to(self.weights.device)
        convolution_parameters, norm_parameters, statistics = group_tensors(model)
        bind_tensors(convolution_parameters + norm_parameters, self.ema_weights)
        bind_tensors(statistics, self.ema_statistics)
        for tensor in *convolution_parameters, *norm_parameters, *statistics:
            tensor.data = tensor.data.clone()
        return model.eval()


class PairedTrainer:
    """Trains one Arm per model on the same batches. On a GPU, it replays one CUDA graph for each."""

    def __init__(self, models, hyp, *, input_size, target_capacity, device, batch_size=BATCH_SIZE):
        self.is_cuda = device.type == "cuda"
        dtype = torch.float16 if self.is_cuda else torch.float32
        images = torch.rand(batch_size, input_size, input_size, 3, dtype=dtype, device=device).permute(0, 3, 1, 2)
        self.padding = torch.tensor(PADDING_TARGET).repeat(target_capacity, 1)
        settings = torch.zeros(len(StepSettings._fields), device=device)
        self.inputs = StepInputs(images, self.padding.to(device, copy=True), settings)
        self.arms = [Arm(model, hyp, self.inputs) for model in models]
        self.truncated_target_count = 0
        self.queued_steps = deque()
        if self.is_cuda:
            for arm in self.arms:
                arm.capture_graph()

    def upload_tensor(self, tensor):
        return tensor.pin_memory().to(self.inputs.images.device, non_blocking=True) if self.is_cuda else tensor

    def load_inputs(self, images, targets, settings):
        """Copy uint8 `images` (batch, 3, size, size), `targets` (count, 6) and `settings` into the static inputs."""
        capacity = len(self.padding)
        self.truncated_target_count += max(len(targets) - capacity, 0)
        self.inputs.images.copy_(self.upload_tensor(images)).div_(255)
        self.inputs.targets.copy_(self.upload_tensor(torch.cat([targets, self.padding])[:capacity]))
        self.inputs.settings.copy_(self.upload_tensor(torch.tensor(settings, dtype=torch.float32)))

    def run_step(self, images, targets, settings):
        """Enqueue one step of every arm. The caller may overwrite the arguments once this returns."""
        self.load_inputs(images, targets, settings)
        if not self.is_cuda:
            for arm in self.arms:
                arm.run_step()
            return
        for arm in self.arms:
            arm.graph.replay()
        self.queued_steps.append(torch.cuda.current_stream().record_event())
        if len(self.queued_steps) > MAX_QUEUED_STEPS:  # each keeps a batch in pinned memory
            self.queued_steps.popleft().synchronize()

    def get_losses(self):
        """Wait for the queued steps, and return each arm's last loss."""
        return [float(arm.loss) for arm in self.arms]
