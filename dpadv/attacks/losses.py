"""What an attack maximises: (logits [B, K], targets) to one float32 value for each example."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(_widened(logits), labels, reduction="none")


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """The best wrong logit less the true one. It keeps its gradient where the softmax saturates."""
    logits, labels = _widened(logits), labels[:, None]
    return logits.scatter(1, labels, -math.inf).amax(1) - logits.gather(1, labels)[:, 0]


def kl_divergence(logits: Tensor, clean_logits: Tensor) -> Tensor:
    """TRADES's objective. Give the attack the clean logits in place of labels."""
    log_p, log_q = _widened(clean_logits).log_softmax(1), _widened(logits).log_softmax(1)
    return (log_p.exp() * (log_p - log_q)).sum(1)


def _widened(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))
