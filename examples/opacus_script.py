"""An Opacus training script in which only the import line has changed."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from dpadv import BatchMemoryManager, PrivacyEngine

digits = load_digits()
x, y = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)
model = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))
criterion = nn.CrossEntropyLoss()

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
with BatchMemoryManager(data_loader=loader, max_physical_batch_size=128, optimizer=optimizer) as batches:
    for _ in range(15):
        for inputs, labels in batches:
            optimizer.zero_grad()
            criterion(model(inputs), labels).backward()
            optimizer.step()

accuracy = (model(x[1500:]).argmax(1) == y[1500:]).float().mean()
print(f"epsilon {engine.get_epsilon(1e-5):.2f}, test accuracy {accuracy:.2f}")
