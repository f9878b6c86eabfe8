"""Private adversarial training with TRADES: two forward passes on each record, clipped once."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from dpadv import PGD, PrivacyEngine, robust_accuracy
from dpadv.attacks import kl_divergence

digits = load_digits()
x, y = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
model = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))
attack = PGD(radius=0.05, step_size=0.025, steps=3, loss=kl_divergence)

engine = PrivacyEngine()
model, optimizer, loader = engine.make_private_with_epsilon(
    module=model,
    optimizer=torch.optim.SGD(model.parameters(), lr=1.0),
    data_loader=DataLoader(TensorDataset(x[:1500], y[:1500]), batch_size=250),
    target_epsilon=8,
    target_delta=1e-5,
    epochs=15,
    max_grad_norm=1.0,
)
for _ in range(15):
    for inputs, labels in loader:
        optimizer.zero_grad()
        clean = model(inputs)
        adversarial = model(attack(model, inputs, clean))
        (F.cross_entropy(clean, labels) + kl_divergence(adversarial, clean).mean()).backward()
        optimizer.step()

accuracy = robust_accuracy(model, x[1500:], y[1500:], PGD(radius=0.05, step_size=0.01, steps=20))
print(f"epsilon {engine.get_epsilon(1e-5):.2f}, robust accuracy {accuracy:.2f}")
