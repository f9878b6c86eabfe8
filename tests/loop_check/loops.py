"""Bodies of training loops, (model, x, y) to a loss: those that couple records, and those that only look as if."""

import copy
import math
from collections import Counter

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.autograd import Variable

from dpadv import PGD, per_example, robust_accuracy
from dpadv.attacks import kl_divergence

COUPLED, SOUND, RANDOM = {}, {}, {}
ce = F.cross_entropy
BETA, LOG = 6.0, []


def each(logits, y):
    return ce(logits, y, reduction="none")


def hot(y, like):
    return F.one_hot(y, 3).to(like)


def coupled(at_fault):
    """`at_fault` is a piece of the line that the error must show."""
    return lambda loop: COUPLED.setdefault(loop.__name__, (loop, at_fault))[0]


def sound(loop):
    return SOUND.setdefault(loop.__name__, loop)


def random(loop):
    """Sound, but with secret draws, so there is no oracle for it."""
    return RANDOM.setdefault(loop.__name__, loop)


def dice(probabilities, target):
    return 1 - (2 * (probabilities * target).sum() + 1) / (probabilities.square().sum() + target.sum() + 1)


# Losses


@coupled("probabilities * target")
def batch_dice(m, x, y):
    return dice(m(x).softmax(1), hot(y, x))


@coupled("mse_loss")
def root_mean_square(m, x, y):
    error = F.mse_loss(m(x), hot(y, x))
    return error.sqrt()


@coupled("mse_loss")
def column_against_row(m, x, y):
    predictions = m(x)[:, :1]
    return F.mse_loss(predictions, y.float())


@coupled("mask.sum()")
def masked_mean(m, x, y):
    mask = (y > 0).float()
    total = (each(m(x), y) * mask).sum()
    return total / mask.sum()


@coupled("mask.sum()")
def mask_that_is_all_ones_so_far(m, x, y):
    mask = y != -100
    total = (each(m(x), y) * mask).sum()
    return total / mask.sum()


@coupled("topk")
def hardest_examples(m, x, y):
    return each(m(x), y).topk(5).values.mean()


@coupled("z @ z.T")
def contrastive(m, x, y):
    z = F.normalize(m(x), dim=1)
    similarity = z @ z.T
    return ce(similarity, torch.arange(len(x)))


@coupled("mean(0)")
def faint_balance_penalty(m, x, y):
    logits = m(x)
    usage = logits.softmax(1).mean(0)
    return ce(logits, y) + 1e-4 * usage.square().sum()


@coupled("bincount")
def weights_from_the_batchs_classes(m, x, y):
    weights = 1 / y.bincount(minlength=3)
    return (each(m(x), y) * weights[y]).mean()


@coupled("losses.mean()")
def outliers_clamped(m, x, y):
    losses = each(m(x), y)
    return losses.clamp(max=(losses.mean() + 2 * losses.std()).detach()).mean()


@coupled("not the mean")
def sum_where_a_mean_is_due(m, x, y):
    return each(m(x), y).sum()


@coupled("not the mean")
def divided_by_the_nominal_size(m, x, y):
    return each(m(x), y).sum() / 24


@coupled("not the mean")
def mean_times_the_size(m, x, y):
    return ce(m(x), y) * len(x)


@coupled("not the mean")
def a_small_term_summed(m, x, y):
    logits = m(x)
    return ce(logits, y) + 1e-4 * logits.square().sum()


@coupled("chosen.sum()")
def normalised_by_a_random_mask(m, x, y):
    chosen = torch.rand(len(x)) < 0.5
    return (each(m(x), y) * chosen).sum() / chosen.sum()


@coupled("norm()")
def gradient_normalised_by_a_hook(m, x, y):
    logits = m(x)
    logits.register_hook(lambda grad: grad / grad.norm())
    return ce(logits, y)


# Inputs


@coupled("x.mean(0)")
def standardised(m, x, y):
    x = (x - x.mean(0)) / x.std(0)
    return ce(m(x), y)


@coupled("x.max()")
def scaled_by_the_maximum(m, x, y):
    x = x.clamp(max=1) / x.max()
    return ce(m(x), y)


@coupled("x[order]")
def mixup(m, x, y):
    order, share = torch.randperm(len(x)), np.random.beta(2, 2)
    mixed = share * x + (1 - share) * x[order]
    logits = m(mixed)
    return share * ce(logits, y) + (1 - share) * ce(logits, y[order])


@coupled("x[order]")
def mixup_by_numpy(m, x, y):
    order = np.random.permutation(len(x))
    return ce(m(0.7 * x + 0.3 * x[order]), y)


@coupled("roll")
def patch_from_the_neighbour_in_place(m, x, y):
    x[:, :2].mul_(0.5).add_(x.roll(1, 0)[:, :2])
    return ce(m(x), y)


@coupled("nanmean")
def gaps_filled_with_the_mean(m, x, y):
    x = torch.where(x.isnan(), x.nanmean(0), x)
    return ce(m(x), y)


@coupled("BatchNorm1d")
def batch_norm_outside_the_model(m, x, y):
    x = nn.BatchNorm1d(6)(x)
    return ce(m(x), y)


@coupled("position")
def half_of_the_batch_perturbed(m, x, y):
    x[: len(x) // 2] += 0.1
    return ce(m(x), y)


@coupled("position")
def weighted_by_position(m, x, y):
    return (each(m(x), y) * torch.linspace(0, 1, len(x))).mean()


@coupled("grad.norm()")
def attack_normalised_over_the_batch(m, x, y):
    (grad,) = torch.autograd.grad(ce(m(x.requires_grad_()), y), x)
    step = grad / grad.norm()
    return ce(m((x + step).detach()), y)


@coupled("batch's size")
def attack_along_the_gradient_of_a_mean(m, x, y):
    (grad,) = torch.autograd.grad(ce(m(x.requires_grad_()), y), x)
    return ce(m((x + 50 * grad).detach()), y)


@coupled("x.mean(0)")
def through_variable(m, x, y):
    x = Variable(x)
    return ce(m(x - x.mean(0)), y)


@coupled("x.std()")
def noise_scaled_by_the_batch(m, x, y):
    return ce(m(torch.normal(x, x.std().expand_as(x))), y)


@coupled("row - centre")
def statistic_closed_over(m, x, y):
    centre = x.mean(0)
    return ce(m(per_example(lambda row: row - centre)(x)), y)


# Values that leave torch and come back


@coupled("x / spread")
def through_item(m, x, y):
    spread = x.std().item() + 1e-8
    return ce(m(x / spread), y)


@coupled("math.sqrt")
def through_float_and_math(m, x, y):
    return ce(m(x / math.sqrt(float(x.var()))), y)


@coupled("max(1, count)")
def through_int(m, x, y):
    count = int((y > 0).sum())
    return (each(m(x), y) * (y > 0)).sum() / max(1, count)


def largest(x):
    return float(x.max())


def scaled(x, by):
    return x / by


@coupled("x / by")
def through_two_functions(m, x, y):
    return ce(m(scaled(x, largest(x))), y)


@coupled("from_numpy")
def through_numpy(m, x, y):
    array = x.numpy()
    return ce(m(x - torch.from_numpy(array.mean(0))), y)


@coupled("x.numpy()")
def written_through_numpy(m, x, y):
    array = x.numpy()
    array -= array.mean(0)
    return ce(m(x), y)


@coupled("fit_transform")
def through_scikit_learn(m, x, y):
    x = torch.tensor(StandardScaler().fit_transform(x), dtype=torch.float32)
    return ce(m(x), y)


@coupled("counts[label]")
def through_a_counter(m, x, y):
    counts = Counter(y.tolist())
    criterion = nn.BCEWithLogitsLoss(pos_weight=torch.tensor([1 / (1 + counts[label]) for label in range(3)]))
    return criterion(m(x), hot(y, x))


@coupled("loss.item()")
def loss_divided_by_its_value(m, x, y):
    loss = ce(m(x), y)
    return loss / loss.item()


@coupled('stats["mean"]')
def through_a_dict(m, x, y):
    stats = {}
    stats["mean"] = x.mean().item()
    return ce(m(x - stats["mean"]), y)


@coupled("(x - low)")
def through_map(m, x, y):
    low, high = map(float, (x.min(), x.max()))
    return ce(m((x - low) / high), y)


@coupled("x / spread[0]")
def through_an_array(m, x, y):
    spread = np.zeros(1)
    spread[0] = x.std()
    return ce(m(x / spread[0]), y)


@coupled("scaler.scale_")
def through_a_fitted_scaler(m, x, y):
    scaler = StandardScaler()
    scaler.fit(x.numpy())
    return ce(m(x / torch.from_numpy(scaler.scale_).float()), y)


@coupled("attack(m, x, y)")
def through_an_attacks_radius(m, x, y):
    attack = PGD(radius=0.1 * x.std().item(), step_size=0.1, steps=1)
    return ce(m(attack(m, x, y)), y)


@coupled("row / spread")
def through_a_closure(m, x, y):
    spread = x.std().item()
    return ce(m(per_example(lambda row: row / spread)(x)), y)


def push(log, value):
    log.append(value)


@coupled("log[-1]")
def through_a_helpers_list(m, x, y):
    log = []
    push(log, x.std().item())
    return ce(m(x / (log[-1] + 1e-8)), y)


@coupled("classes")
def through_the_number_of_classes_present(m, x, y):
    classes = len(y.unique())
    return ce(m(x), y, label_smoothing=0.3 / classes)


# Sound


@sound
def focal(m, x, y):
    losses = each(m(x), y)
    return (0.25 * (1 - (-losses).exp()) ** 2 * losses).mean()


@sound
def dice_for_each_example(m, x, y):
    probabilities, target = m(x).softmax(1), hot(y, x)
    return (1 - (2 * (probabilities * target).sum(1) + 1) / (probabilities.sum(1) + target.sum(1) + 1)).mean()


@sound
def dice_by_per_example(m, x, y):
    return per_example(dice)(m(x).softmax(1), hot(y, x)).mean()


@sound
def dice_by_vmap(m, x, y):
    return torch.vmap(dice)(m(x).softmax(1), hot(y, x)).mean()


@sound
def dice_in_a_python_loop(m, x, y):
    return torch.stack([dice(*pair) for pair in zip(m(x).softmax(1), hot(y, x), strict=True)]).mean()


@sound
def summed_in_a_python_loop(m, x, y):
    logits, total = m(x), 0
    for row in range(x.size(0)):
        total += ce(logits[row : row + 1], y[row : row + 1])
    return total / x.size(0)


@sound
def a_branch_for_each_row(m, x, y):
    logits = m(x)
    return sum((2 if y[row] == 0 else 1) * ce(logits[row], y[row]) for row in range(len(y))) / len(y)


@sound
def rows_standardised(m, x, y):
    return ce(m((x - x.mean(1, keepdim=True)) / x.std(1, keepdim=True)), y)


@sound
def numpy_inside_per_example(m, x, y):
    return ce(m(per_example(lambda row: torch.from_numpy(row.numpy() / row.numpy().max()))(x)), y)


@sound
def sum_over_len(m, x, y):
    return each(m(x), y).sum() / len(x)


@sound
def sum_over_every_kind_of_size(m, x, y):
    logits, count = m(x.view(len(x), 2, 3).reshape(x.shape[0], -1)), len(y)
    total = ce(logits, y, reduction="sum")
    return total / x.size(0) + (1.0 / count) * total + total / float(y.numel()) + logits.sum() / (3 * count)


@sound
def weight_over_the_size(m, x, y):
    size = len(x)
    total = ce(m(x), y, reduction="sum")
    return BETA / size * total + math.pi * (1 / size) * total + total / (0.5 * size)


@sound
def picked_by_arange(m, x, y):
    scores = m(x).log_softmax(1)
    return -(scores[torch.arange(len(y)), y] + scores[range(len(y)), y] + scores[np.arange(len(y)), y]).mean()


@sound
def masked_over_the_size(m, x, y):
    return each(m(x), y)[y > 0].sum() / len(x)


@sound
def weighted_by_public_class_weights(m, x, y):
    return (each(m(x), y) * torch.tensor([3.0, 1.0, 0.5]).to(x)[y]).mean()


@sound
def one_logit(m, x, y):
    return F.binary_cross_entropy(m(x)[:, 0].sigmoid(), (y > 1).to(x))


@sound
def two_views_joined_for_the_loss(m, x, y):
    return ce(torch.cat([m(x), m(1 - x)]), y.repeat(2))


@sound
def sorted_by_a_feature(m, x, y):
    order = x[:, 0].argsort()
    return ce(m(x[order]), y[order])


@sound
def shuffled(m, x, y):
    order = torch.randperm(len(x))
    return ce(m(x[order]), y[order])


@sound
def changed_in_place(m, x, y):
    x = x.clone()
    x[x < 0.2] = 0
    x[:, 0] *= 2
    return ce(m(x), y)


@sound
def copied_into_a_buffer(m, x, y):
    buffer = torch.zeros(64, 6, dtype=x.dtype)
    buffer[: len(x)] = x
    return ce(m(buffer[: len(x)]), y)


@sound
def old_style(m, x, y):
    return ce(m(Variable(x).view(-1, 6) / 2), Variable(y))


@sound
def fgsm_by_backward(m, x, y):
    x.requires_grad = True
    ce(m(x), y).backward()
    m.zero_grad()
    return ce(m((x + 0.1 * x.grad.data.sign()).clamp(0, 1).detach()), y)


@sound
def pgd_on_a_delta(m, x, y):
    delta = torch.zeros(x.shape, dtype=x.dtype, requires_grad=True)
    for _ in range(3):
        ce(m(x + delta), y).backward()
        delta.data = (delta + 0.04 * delta.grad.detach().sign()).clamp(-0.1, 0.1)
        delta.grad.zero_()
    m.zero_grad()
    return ce(m(x + delta.detach()), y)


@sound
def l2_attack_on_a_mean(m, x, y):
    adversarial = x.clone()
    for _ in range(3):
        (grad,) = torch.autograd.grad(ce(m(adversarial.requires_grad_()), y), adversarial)
        norms = grad.view(len(x), -1).norm(dim=1) + 1e-10
        adversarial = adversarial.detach() + 0.1 * grad / norms.view(len(x), 1)
    return ce(m(adversarial), y)


@sound
def our_attack_with_a_loss_that_would_mix_rows(m, x, y):
    attack = PGD(0.1, 0.05, 2, random_start=False, loss=lambda logits, y: each(logits, y) / (1 + logits.detach().std()))
    return ce(m(attack(m, x, y)), y)


@sound
def labels_from_the_model_in_eval_mode(m, x, y):
    with torch.no_grad():
        guesses = m.eval()(x).argmax(1)
    return ce(m.train()(x), guesses)


def accuracy(logits, y):
    return (logits.argmax(1) == y).float().mean().item()


def with_metrics(logits, y, weight, so_far):
    return weight * ce(logits, y), so_far + accuracy(logits, y)


@sound
def logging_everywhere(m, x, y):
    assert not x.isnan().any()
    LOG.append((x.mean().item(), float(x.max()), np.bincount(y.numpy()), y.tolist(), f"{x.std():.2f}"))
    logits, seen = m(x), len(LOG)
    correct = (np.argmax(logits.detach().cpu().numpy(), 1) == y.cpu().numpy()).sum()
    loss, running = with_metrics(logits, y, math.sqrt(BETA), correct)
    LOG.append({"loss": loss.item(), "running": running, "seen": seen, "copy": copy.deepcopy(x)})
    LOG.append(robust_accuracy(m, x, y, PGD(0.1, 0.1, 1)))
    LOG.clear()
    return loss + BETA / 7 * logits.square().sum() / len(x)


def loss_and_next_step(logits, y, step):
    return ce(logits, y).item(), step + 1


@sound
def warm_up_counted_beside_the_log(m, x, y):
    logits, history = m(x), []
    logged, step = loss_and_next_step(logits, y, 2)
    history.append(logged)
    return ce(logits, y) * (step / 7) * (len(history) / 3)


@sound
def round_trip_through_a_list(m, x, y):
    return ce(m(x), torch.tensor(y.tolist()))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return 2 * logits

    @staticmethod
    def backward(ctx, grad):
        return -grad


@sound
def custom_function(m, x, y):
    return ce(Reversed.apply(m(x)), y)


@random
def trades_by_hand(m, x, y):
    adversarial = x.detach() + 0.001 * torch.randn(x.shape)
    m.eval()
    for _ in range(3):
        adversarial.requires_grad_()
        divergence = F.kl_div(m(adversarial).log_softmax(1), m(x).softmax(1), reduction="sum")
        adversarial = adversarial.detach() + 0.02 * torch.autograd.grad(divergence, [adversarial])[0].sign()
        adversarial = torch.min(torch.max(adversarial, x - 0.05), x + 0.05).clamp(0, 1)
    m.train()
    logits, size = m(x), len(x)
    robust = F.kl_div(m(Variable(adversarial)).log_softmax(1), logits.softmax(1), reduction="sum")
    return ce(logits, y) + BETA * (1.0 / size) * robust


@random
def trades_by_our_attack(m, x, y):
    clean = m(x)
    return ce(clean, y) + kl_divergence(m(PGD(0.1, 0.05, 2, loss=kl_divergence)(m, x, clean)), clean).mean()


@random
def noise_dropout_and_flips(m, x, y):
    flipped = torch.where(torch.rand(len(x), 1) < 0.5, x.flip(1), x)
    noisy = F.dropout(flipped + 0.1 * torch.randn_like(x), 0.2) * (0.9 + 0.2 * np.random.rand())
    return ce(F.gumbel_softmax(m(torch.bernoulli(noisy.clamp(0, 1)))), y)


@random
def sampled_from_the_outputs(m, x, y):
    latent = torch.distributions.Normal(m(x), 0.1).rsample()
    return ce(latent, y)


GENERATOR = nn.Sequential(nn.Linear(24, 6), nn.Sigmoid())


def against_fakes(m, x, noise):
    real, fake = m(x)[:, 0], m(GENERATOR(noise).detach())[:, 0]
    label = torch.full((x.size(0),), 1.0)
    return F.binary_cross_entropy_with_logits(real, label) + F.binary_cross_entropy_with_logits(fake, 0 * label)


@random
def fakes_from_torch(m, x, y):
    return against_fakes(m, x, torch.randn(len(x), GENERATOR[0].in_features))


@random
def fakes_from_numpy(m, x, y):
    return against_fakes(m, x, Variable(torch.FloatTensor(np.random.normal(0, 1, (x.shape[0], 24)))))


@random
def draws_as_wide_as_the_batch_is_long(m, x, y):
    return against_fakes(m, x, torch.randn(len(x), 24))


@random
def cut_out_of_each_row(m, x, y):
    for row in range(len(x)):
        x[row, np.random.randint(6)] = 0
    return ce(m(x), y)


@random
def nothing_but_draws(m, x, y):
    return ce(m(torch.from_numpy(np.random.default_rng().normal(size=(len(x), 6))).float()), y)
