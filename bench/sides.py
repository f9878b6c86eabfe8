"""The competitors. Each takes a model and a batch, and returns a function that makes one whole training step."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

import dpadv
from bench.workloads import Loss
from dpadv.attacks.victim import grey_filters_channels_last
from dpadv.data import Split
from dpadv.privacy.clipping import Clipping
from dpadv.privacy.mechanism import Mechanism
from dpadv.privacy.randomness import Secrets
from dpadv.training.algorithm import dp_adv
from dpadv.training.batch_sizes import BatchSizes
from dpadv.training.execution import Execution
from dpadv.training.feed import Feed
from dpadv.training.hardware import has_native_bf16, records_per_batch
from dpadv.training.plan import make_plan
from dpadv.training.ranks import Ranks
from dpadv_kernels import matmul

RADIUS, STEP_SIZE, ATTACK_STEPS = 8 / 255, 2 / 255, 10
Step = Callable[[], None]


@dataclass(frozen=True)
class Setting:
    model: nn.Module
    x: Tensor
    y: Tensor
    adversarial: bool = False
    physical: int | None = None  # None leaves the choice to the side
    noise: float = 1.0
    bound: float = 1.0
    lr: float = 1e-3
    bf16: bool = False

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.model.parameters(), lr=self.lr, momentum=0.9)

    def pieces(self) -> list[tuple[Tensor, Tensor]]:
        size = self.physical or len(self.x)
        return list(zip(self.x.split(size), self.y.split(size), strict=True))


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x


def ordinary_pgd(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """The loop as it is usually written."""
    x_adv = (x + torch.empty_like(x).uniform_(-RADIUS, RADIUS)).clamp(0, 1)
    for _ in range(ATTACK_STEPS):
        x_adv.requires_grad_()
        (grad,) = torch.autograd.grad(F.cross_entropy(model(x_adv), y), x_adv)
        x_adv = (x + (x_adv.detach() + STEP_SIZE * grad.sign() - x).clamp(-RADIUS, RADIUS)).clamp(0, 1)
    return x_adv


def in_bf16(attack: Callable) -> Callable:
    """Where the hardware has it, as in the trainer. Every side but Opacus as written attacks like this."""

    def narrowed(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16, enabled=has_native_bf16(x.device)):
            return attack(model, x, y)

    return narrowed


our_pgd = in_bf16(dpadv.PGD(RADIUS, STEP_SIZE, ATTACK_STEPS))


@in_bf16
def tuned_pgd(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    with grey_filters_channels_last(model):
        return _pgd_in_pieces(model, x, y)


def _pgd_in_pieces(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """In channels_last, in pieces that stay in a CPU's cache, with the box worked out once."""
    size, attacked = len(x) if x.is_cuda else 64, []
    for clean, labels in zip(channels_last(x).split(size), y.split(size), strict=True):
        lower, upper = (clean - RADIUS).clamp_(min=0), (clean + RADIUS).clamp_(max=1)
        x_adv = torch.empty_like(clean).uniform_(-RADIUS, RADIUS).add_(clean).clamp_(0, 1)
        for _ in range(ATTACK_STEPS):
            leaf = x_adv.detach().requires_grad_()
            (grad,) = torch.autograd.grad(F.cross_entropy(model(leaf), labels), leaf)
            x_adv.add_(grad.sign_(), alpha=STEP_SIZE).clamp_(lower, upper)
        attacked.append(x_adv)
    return torch.cat(attacked)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return matmul.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        matmul.add_product(total := torch.zeros_like(weight), g, x)
        return matmul.linear(g, weight.mT) if wanted[0] else None, total, g.sum(0) if wanted[2] else None


def with_our_products(model: nn.Module) -> None:
    """Give plain training the matrix products that the engine uses, where they differ from PyTorch's."""

    def forward(layer: nn.Module, x: Tensor) -> Tensor:
        rows, weight = x.flatten(0, -2), layer.weight if isinstance(layer, nn.Linear) else layer.weight.mT
        if torch.is_autocast_enabled("cpu") or not matmul.suits_convolution(rows, weight):
            return type(layer).forward(layer, x)
        return _Linear.apply(rows, weight, layer.bias).unflatten(0, x.shape[:-1])

    for layer in model.modules():
        if type(layer) is nn.Linear or type(layer).__name__ == "Conv1D":  # the second is Hugging Face's
            layer.forward = functools.partial(forward, layer)


def non_private(setting: Setting) -> Step:
    model, loss = setting.model, Loss()
    with_our_products(model)
    if setting.x.dim() == 4:
        model.to(memory_format=torch.channels_last)
    optimizer = setting.optimizer()

    def step() -> None:
        optimizer.zero_grad()
        for x, y in setting.pieces():
            x = tuned_pgd(model, x, y) if setting.adversarial else channels_last(x)
            (loss(model(x), y) * (len(x) / len(setting.x))).backward()
        optimizer.step()

    return step


class Records(Dataset):
    """Fetches a batch by one indexing operation, so that loading costs neither library much."""

    def __init__(self, x: Tensor, y: Tensor) -> None:
        self.x, self.y = x, y

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, index: Any) -> tuple[Tensor, Tensor]:
        return self.x[index], self.y[index]

    def __getitems__(self, indices: list[int]) -> tuple[Tensor, Tensor]:
        return self[torch.tensor(indices)]


def opacus_style(library: Any, manager: Any, setting: Setting, attack: Callable, **options: Any) -> Step:
    """One script for both libraries. The sample rate is 1, so that every step has the same size."""
    made = library.PrivacyEngine().make_private(
        module=setting.model,
        optimizer=setting.optimizer(),
        data_loader=DataLoader(Records(setting.x, setting.y), batch_size=len(setting.x), collate_fn=tuple),
        noise_multiplier=setting.noise,
        max_grad_norm=setting.bound,
        **options,
    )
    model, optimizer, loader, loss = made[0], made[1], made[-1], made[2] if len(made) == 4 else Loss()

    def step() -> None:
        pieces = contextlib.nullcontext(loader)
        if setting.physical:
            pieces = manager(data_loader=loader, max_physical_batch_size=setting.physical, optimizer=optimizer)
        with pieces as batches:
            for x, y in batches:
                x = attack(model, x, y) if setting.adversarial else x
                loss(model(x), y).backward()
                optimizer.step()
                optimizer.zero_grad(set_to_none=True)  # last, or a side would hold its gradients while the others run

    return step


def drop_in(setting: Setting) -> Step:
    return opacus_style(dpadv, dpadv.BatchMemoryManager, setting, our_pgd)


def with_opacus(setting: Setting, mode: str = "hooks", tuned: bool = False) -> Step:
    import opacus
    from opacus.utils.batch_memory_manager import BatchMemoryManager

    warnings.filterwarnings("ignore", "In CPU autocast|Secure RNG|Full backward hook|There is a performance drop")

    def attack(model: Any, x: Tensor, y: Tensor) -> Tensor:
        if mode == "ew":  # it has no hooks to disable
            return tuned_pgd(model._module, x, y).contiguous()
        model.disable_hooks()
        # Opacus gets convolutions' gradients wrong on channels_last input.
        x_adv = (tuned_pgd if tuned else ordinary_pgd)(model, x, y).contiguous()
        model.enable_hooks()
        return x_adv

    options = {"criterion": Loss()} if mode == "ghost" else {}
    return opacus_style(opacus, BatchMemoryManager, setting, attack, grad_sample_mode=mode, **options)


def _noisy_step(setting: Setting, optimizer: torch.optim.Optimizer, sums: dict[str, Tensor]) -> None:
    for name, param in setting.model.named_parameters():
        param.grad = sums[name].add_(torch.randn_like(param), alpha=setting.noise * setting.bound).div_(len(setting.x))
    optimizer.step()


def compiled_vmap(setting: Setting) -> Step:
    """torch.compile round vmap(grad), clipping and the sum: Opacus's "no_op" mode at its best."""
    model, optimizer, loss = setting.model, setting.optimizer(), Loss()

    def one(params: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return loss(torch.func.functional_call(model, params, x[None]), y[None])

    @torch.compile(dynamic=False, fullgraph=True)
    def clipped(params: dict[str, Tensor], x: Tensor, y: Tensor, bound: Tensor) -> dict[str, Tensor]:
        grads = torch.func.vmap(torch.func.grad(one), (None, 0, 0))(params, x, y)
        factors = (bound / sum(g.flatten(1).square().sum(1) for g in grads.values()).sqrt()).clamp(max=1)
        return {name: torch.tensordot(factors, g, 1) for name, g in grads.items()}

    def step() -> None:
        params = {name: param.detach() for name, param in model.named_parameters()}
        sums = {name: torch.zeros_like(param) for name, param in params.items()}
        for x, y in setting.pieces():
            x = tuned_pgd(model, x, y).contiguous() if setting.adversarial else x
            for name, total in clipped(params, x, y, torch.tensor(setting.bound, device=x.device)).items():
                sums[name] += total
        _noisy_step(setting, optimizer, sums)

    return step


def functional(setting: Setting) -> Step:
    model, optimizer, loss = setting.model, setting.optimizer(), Loss()

    def step() -> None:
        x = our_pgd(model, setting.x, setting.y) if setting.adversarial else setting.x
        options = {"max_grad_norm": setting.bound, "max_physical_batch_size": setting.physical}
        _noisy_step(setting, optimizer, dpadv.clipped_grad_sum(model, loss, x, setting.y, **options))

    return step


def trainer(setting: Setting, replay: bool = True, **recipe: Any) -> Step:
    """The trainer's own loop, sampling and loading included."""
    model, x = setting.model.to(memory_format=torch.channels_last), setting.x
    recipe = {
        "strategy": "dp-adv" if setting.adversarial else "dp",
        "epochs": 10**6,
        "batch_size": len(x),
        "attack": {"radius": RADIUS, "step_size": STEP_SIZE, "steps": ATTACK_STEPS},
    } | recipe
    plan = make_plan(dpadv.Recipe(**recipe), len(x))
    mechanism = Mechanism(
        setting.optimizer(),
        noise_multiplier=setting.noise,
        clipping=Clipping(setting.bound),
        expected_batch_size=len(x),
        reuse_sums=True,
    )
    execution = Execution(x.device, setting.bf16, replay)
    with execution.autocast():
        size = setting.physical or records_per_batch(model, torch.zeros_like(x[:2]).float(), plan.recipe)
    sizes = BatchSizes.for_run(plan, size, 1, one_shape=x.is_cuda or setting.bf16)
    feed = Feed(Split.from_tensors(x, setting.y).to(x.device), Secrets(), Ranks(), x.device, torch.channels_last, sizes)
    steps = dp_adv(model, mechanism, feed, plan, execution, range(plan.steps))

    def step() -> None:
        next(steps)

    return step


def _under_autocast(forward: Callable[[Tensor], Tensor], device: torch.device) -> Callable[[Tensor], Tensor]:
    def narrowed(x: Tensor) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16):
            return forward(x).float()

    return narrowed


@dataclass(frozen=True)
class Side:
    name: str
    make: Callable[[Setting], Step]
    physical: int | None = None
    detail: str = ""
    for_opacus: bool = False  # recurrent and attention layers must first be swapped for Opacus's own

    def prepare(self, setting: Setting) -> tuple[nn.Module, Step]:
        model = setting.model
        if self.for_opacus:
            from opacus.validators import ModuleValidator

            model = ModuleValidator.fix(model).to(setting.x.device)
        if setting.bf16:
            model.forward = _under_autocast(model.forward, setting.x.device)
        return model, self.make(replace(setting, model=model, physical=self.physical))
