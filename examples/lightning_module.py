"""A LightningModule that makes itself private. It must hand Lightning the private loader."""

import lightning
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from dpadv import DPDataLoader, PrivacyEngine

digits = load_digits()
x, y = torch.tensor(digits.data / 16).float(), torch.tensor(digits.target)


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))
        self.engine = PrivacyEngine()
        self.loader = DPDataLoader.from_data_loader(DataLoader(TensorDataset(x[:1500], y[:1500]), batch_size=250))

    def train_dataloader(self):
        return self.loader

    def configure_optimizers(self):
        _, optimizer, _ = self.engine.make_private(
            module=self,
            optimizer=torch.optim.SGD(self.parameters(), lr=1.0),
            data_loader=self.loader,
            noise_multiplier=1.3,
            max_grad_norm=1.0,
        )
        return optimizer

    def training_step(self, batch):
        inputs, labels = batch
        return F.cross_entropy(self.net(inputs), labels)


model = Classifier()
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
lightning.Trainer(max_epochs=15, devices=1, **quiet).fit(model)

accuracy = (model.cpu().net(x[1500:]).argmax(1) == y[1500:]).float().mean()
print(f"epsilon {model.engine.get_epsilon(1e-5):.2f}, test accuracy {accuracy:.2f}")
