"""A small GPT-2 learns to count, privately, from padded batches and with its own loss."""

import torch
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

from dpadv import PrivacyEngine

sequences = [torch.arange(start % 11, start % 11 + 4 + start % 5) for start in range(2000)]


def collate(rows):
    labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}


config = GPT2Config(vocab_size=20, n_positions=8, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config)

engine = PrivacyEngine()
model, optimizer, loader = engine.make_private_with_epsilon(
    module=model,
    optimizer=torch.optim.AdamW(model.parameters(), lr=0.01),
    data_loader=DataLoader(sequences, batch_size=200, collate_fn=collate),
    target_epsilon=8,
    target_delta=1e-5,
    epochs=4,
    max_grad_norm=1.0,
)
for _ in range(4):
    for batch in loader:
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

with torch.no_grad():
    guesses = model.eval()(torch.arange(5, 12)[None]).logits.argmax(2)
accuracy = (guesses == torch.arange(6, 13)).float().mean()
print(f"epsilon {engine.get_epsilon(1e-5):.2f}, next-token accuracy {accuracy:.2f}")
