"""LARS, SGD, SGDW, AdamW and Muon with fp32 masters, on all tensors at once, with no host sync.

update_rule.py has the formulas of LARS, and muon.py those of Muon.
"""

import math

import torch
from torch import Tensor

from ...model.resnet import is_matrix
from ...settings.schema import UpdateSettings
from .. import update_rule
from .buffers import FlatBuffer, Gradients, Tensors
from .muon import Orthogonalizer, TiledOrthogonalizer


class Optimizer:
    """Updates `weights` in place from `grads`. fp16 weights turn on loss scaling."""

    def __init__(self, settings: UpdateSettings, weights: Tensors, fused: bool = False) -> None:
        """`fused` takes the Triton kernel for the momentum step."""
        self._settings = settings
        self._is_fused = fused and update_rule.slot_names(settings) == ("momentum",)
        dtypes = {weight.dtype for weight in weights.values()}
        self.scales_loss = torch.float16 in dtypes

        # Matrices are one run of rows, in the order of the backward pass and so of the allreduce.
        backward = reversed(weights.items())
        weights = dict(sorted(backward, key=lambda item: not is_matrix(item[1].shape)))
        self.grads = Gradients(weights, accumulates=settings.accumulate > 1)
        self._slots = {slot: FlatBuffer(weights) for slot in update_rule.slot_names(settings)}
        if settings.average_half_life:
            self._slots[update_rule.AVERAGE] = FlatBuffer(weights)
        self._masters = FlatBuffer(weights)
        self._low_precision = self._adopt(weights)

        device = self._masters.rows.device
        counters = update_rule.initial_counters(self.scales_loss)
        self.counters = {name: torch.tensor([v], device=device) for name, v in counters.items()}
        self._one = torch.ones(1, device=device)

        # An entry for each tensor.
        shapes = {name: weight.shape for name, weight in weights.items()}
        decays = [update_rule.weight_decay(settings, name, shapes[name]) for name in shapes]
        self._decays = torch.tensor(decays, device=device)
        self._trusted = torch.tensor([is_matrix(shape) for shape in shapes.values()], device=device)
        self._ones = torch.ones(len(shapes), device=device)
        row_counts = torch.tensor(self._masters.row_counts)
        self._tensor_of_row = torch.repeat_interleave(row_counts).unsqueeze(1).to(device)

        if settings.optimizer == "muon":
            convolutions = [grad for grad in self.grads.views.values() if grad.dim() == 4]
            dtype = torch.bfloat16 if torch.bfloat16 in dtypes else torch.float32
            kind = TiledOrthogonalizer if device.type == "cuda" else Orthogonalizer
            self._orthogonalize = kind(convolutions, dtype)
            he_norms = [math.sqrt(2 * shape[0]) for shape in shapes.values()]
            self._he_norms = torch.tensor(he_norms, device=device)

    @property
    def masters(self) -> Tensors:
        return self._masters.views

    @property
    def slots(self) -> dict[str, Tensors]:
        return {slot: buffer.views for slot, buffer in self._slots.items()}

    @property
    def state(self) -> Tensors:
        return update_rule.named_state(self.masters, self.slots, self.counters)

    @torch.no_grad()
    def step(self, lr: Tensor) -> Tensor:
        """Queues an update. Returns a flag on the device: 1, or 0 if the step overflowed."""
        settings = self._settings
        norms = self._ones  # which spares a pass, where nothing depends on them
        if self.scales_loss or settings.clip_global_norm or settings.optimizer == "lars":
            norms = self.grads.norms()

        is_finite = self._one
        if self.scales_loss:
            all_finite = norms.norm().isfinite()
            is_finite = self._one * all_finite
            norms = norms.where(all_finite, 1)
            if not self._is_fused:
                self.grads.rows.nan_to_num_(0, 0, 0)  # a rate of zero would not cancel a NaN
        factor = update_rule.gradient_factor(settings, norms.norm(), self.counters["loss_scale"])

        if settings.optimizer == "adamw":
            self._adamw(lr, factor, is_finite)
        elif settings.optimizer == "muon":
            self._muon(lr, factor, is_finite)
        else:
            self._momentum_step(lr, norms * factor, factor, is_finite)

        if not self._is_fused:
            self._refresh_low_precision()
        if self.grads.accumulates:
            self.grads.rows.zero_()

        update_rule.count_step(self.counters, is_finite, lr)
        if self.scales_loss:
            update_rule.update_loss_scale(self.counters, is_finite)
        return is_finite

    @torch.no_grad()
    def update_average(self, weight: float) -> None:
        self._slots[update_rule.AVERAGE].rows.lerp_(self._masters.rows, weight)

    @torch.no_grad()
    def swap_average(self) -> None:
        average = self._slots[update_rule.AVERAGE].rows
        trained = self._masters.rows.clone()
        self._masters.rows.copy_(average)
        average.copy_(trained)
        self._refresh_low_precision()

    def _adopt(self, weights: Tensors) -> Tensor:
        """An fp32 weight becomes its own master. The matrices may instead be 16-bit copies, and
        then move into the rows that this returns."""
        copies = {name: weight for name, weight in weights.items() if weight.dtype != torch.float32}
        rows = self._masters.rows[:0]
        places = dict(self.masters)
        if copies:
            buffer = FlatBuffer(copies, next(iter(copies.values())).dtype)
            rows = buffer.rows
            places |= buffer.views

        for name, weight in weights.items():
            self.masters[name].copy_(weight.detach())
            places[name].copy_(weight.detach())
            weight.data = places[name]
        return rows

    def _refresh_low_precision(self) -> None:
        self._low_precision.copy_(self._masters.rows[: len(self._low_precision)])

    def _by_row(self, per_tensor: Tensor) -> Tensor:
        return per_tensor[self._tensor_of_row]

    def _momentum_step(
        self, lr: Tensor, grad_norms: Tensor, factor: Tensor, is_finite: Tensor
    ) -> None:
        settings = self._settings
        masters = self._masters.rows
        velocity = self._slots["momentum"].rows

        step_sizes = (is_finite * -lr).expand_as(grad_norms)
        if settings.optimizer == "lars":
            weight_norms = self._masters.norms()
            trust = settings.lars_eta * weight_norms / (grad_norms + self._decays * weight_norms)
            has_trust = self._trusted & (weight_norms > 0) & (grad_norms > 0)
            step_sizes = step_sizes * trust.where(has_trust, 1)

        momentum = update_rule.momentum(settings, lr, self.counters["previous_lr"])
        momentum = update_rule.select(is_finite, momentum, 1)
        gradient_steps = step_sizes * factor
        decay_steps = step_sizes * self._decays
        is_decoupled = settings.optimizer == "sgdw"

        if self._is_fused:
            from .gpu_kernels.update import momentum_step

            momentum_step(
                self.grads.rows,
                velocity,
                masters,
                self._low_precision,
                self._tensor_of_row,
                gradient_steps,
                decay_steps,
                momentum,
                is_finite,
                is_decoupled,
            )
            return

        velocity.mul_(momentum)
        velocity.addcmul_(self.grads.rows, self._by_row(gradient_steps))
        decayed = masters if is_decoupled else velocity
        decayed.addcmul_(masters, self._by_row(decay_steps))
        masters.addcmul_(velocity, is_finite)

    def _muon(self, lr: Tensor, factor: Tensor, is_finite: Tensor) -> None:
        settings = self._settings
        masters = self._masters.rows
        means = self._slots["mean"].rows
        updates = self.grads.rows  # made in the gradients' place

        if self.scales_loss or settings.clip_global_norm:
            updates.mul_(factor)
        means.lerp_(updates, is_finite * (1 - settings.mom))
        updates.lerp_(means, settings.mom)  # Nesterov's look ahead
        self._orthogonalize()

        trust = settings.lars_eta * self._he_norms / self.grads.norms().clamp(min=1e-30)
        step_sizes = is_finite * -lr * trust.where(self._trusted, 1)
        masters.mul_(self._by_row(1 - is_finite * lr * self._decays))
        masters.addcmul_(updates, self._by_row(step_sizes))

    def _adamw(self, lr: Tensor, factor: Tensor, is_finite: Tensor) -> None:
        settings = self._settings
        self.grads.rows.mul_(factor)

        matrix_rows = self.grads.count_matrix_rows(among=self.masters)
        for rows, decay in ((slice(matrix_rows), settings.wd), (slice(matrix_rows, None), 0.0)):
            torch._fused_adamw_(
                [self._masters.rows[rows]],
                [self.grads.rows[rows]],
                [self._slots["mean"].rows[rows]],
                [self._slots["variance"].rows[rows]],
                [],
                [self.counters["applied_steps"][0] + 1],
                lr=lr[0],
                beta1=settings.mom,
                beta2=settings.adam_beta2,
                weight_decay=decay,
                eps=settings.adam_epsilon,
                amsgrad=False,
                maximize=False,
                found_inf=1 - is_finite[0],
            )
