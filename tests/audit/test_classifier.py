import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from dpadv import PGD
from dpadv.audit import audit_membership
from dpadv.audit.records import as_records, predict
from dpadv.audit.scores import confidence_scores


def table(count, seed):
    """Standardised rows, not images: the label follows the first column, with much noise."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 20, generator=generator)
    return x, (x[:, 0] + torch.randn(count, generator=generator) > 0).long()


def fit(x, y):
    model = nn.Sequential(nn.Linear(20, 128), nn.ReLU(), nn.Linear(128, 2))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(80):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model


MEMBERS, OTHERS = table(600, 0), table(600, 1)


@pytest.fixture(scope="module")
def overfitted():
    torch.manual_seed(0)
    return fit(*MEMBERS)


def test_an_overfitted_model_is_caught_and_reference_models_beat_thresholds(overfitted):
    seen = []

    def train_reference(own, added):
        seen.append((own, added))
        return fit(*(torch.cat([inside[own], outside[added]]) for inside, outside in zip(MEMBERS, OTHERS, strict=True)))

    attack = PGD(0.05, 0.02, 3, bounds=None)
    result = audit_membership(overfitted, MEMBERS, OTHERS, attack=attack, train_reference=train_reference, references=4)
    assert result.leak_detected
    assert result.attacks["loss"].held_out.accuracy.low > 0.6
    assert result.attacks["adversarial_loss"].held_out.accuracy.low > 0.6
    rates = {name: each.tpr_at_fpr["0.01"] for name, each in result.attacks.items()}
    assert max(rates["lira"].low, rates["rmia"].low) > max(rates["confidence"].high, rates["loss"].high)
    # Each reference model trains on as many records as the target, and the two of a pair on different ones.
    assert [len(own) + len(added) for own, added in seen] == [600] * 4
    assert len(np.intersect1d(seen[0][1], seen[1][1])) == 0


def test_one_reference_model_from_elsewhere_is_enough(overfitted):
    result = audit_membership(overfitted, MEMBERS, OTHERS, reference_models=[fit(*table(600, 2))])
    assert {"lira", "rmia"} <= set(result.above_chance)


def test_on_members_and_non_members_drawn_alike_the_interval_covers_one_half(overfitted):
    results = [audit_membership(overfitted, table(200, 10 + 2 * n), table(200, 11 + 2 * n)) for n in range(100)]
    assert 0.9 <= np.mean([result.accuracy.low <= 0.5 <= result.accuracy.high for result in results]) <= 0.99
    assert np.mean([result.leak_detected for result in results]) <= 0.05


def test_a_different_mix_of_classes_is_not_taken_for_leakage():
    model = nn.Linear(20, 2)
    with torch.no_grad():
        model.bias.copy_(torch.tensor([5.0, 0.0]))
    skewed = [(table(2000, seed)[0], (torch.rand(2000) < share).long()) for seed, share in ((0, 0.1), (1, 0.9))]
    assert not audit_membership(model, *skewed).leak_detected


def test_every_form_of_the_same_data_gives_the_same_result(overfitted):
    expected = audit_membership(overfitted, MEMBERS, OTHERS)
    arrays = MEMBERS[0].double().numpy(), MEMBERS[1].double().numpy()[:, None]
    assert audit_membership(overfitted, arrays, TensorDataset(*OTHERS)) == expected
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert audit_membership(overfitted, MEMBERS, OTHERS) == expected


def test_a_model_that_returns_probabilities_scores_as_its_logits_do():
    model, records = nn.Linear(20, 3), as_records(MEMBERS, "members")
    plain, softmax = predict(model, records), predict(nn.Sequential(model, nn.Softmax(dim=1)), records)
    np.testing.assert_allclose(confidence_scores(softmax), confidence_scores(plain), atol=1e-5)


def test_the_model_is_audited_in_eval_mode_and_left_as_it_was():
    model = nn.Sequential(nn.Linear(20, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2)).bfloat16()
    assert audit_membership(model, MEMBERS, OTHERS) == audit_membership(model, MEMBERS, OTHERS)
    assert model.training
    assert model[1].num_batches_tracked == 0
    assert all(param.requires_grad and param.dtype == torch.bfloat16 for param in model.parameters())


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ((MEMBERS[0][:0], MEMBERS[1][:0]), "no members"),
        ([], "no members"),
        ((MEMBERS[0], MEMBERS[1][:5]), "600 inputs but 5 labels"),
        ((MEMBERS[0], MEMBERS[1] + 0.5), "not class numbers"),
        ((MEMBERS[0], MEMBERS[1] - 1), "not class numbers"),
        ((MEMBERS[0], MEMBERS[1].numpy().astype(str)), "not class numbers"),
        ((MEMBERS[0], nn.functional.one_hot(MEMBERS[1], 3)), "one class number for each example"),
        ((MEMBERS[0] * torch.nan, MEMBERS[1]), "NaN"),
        (DataLoader(TensorDataset(*MEMBERS)), r"\.dataset"),
    ],
)
def test_bad_data_gets_a_clear_message(members, message):
    with pytest.raises(ValueError, match=message):
        audit_membership(nn.Linear(20, 2), members, OTHERS)


def test_a_model_that_does_not_fit_the_labels_gets_a_clear_message():
    with pytest.raises(ValueError, match="No class has both"):
        audit_membership(nn.Linear(20, 4), (MEMBERS[0], MEMBERS[1] + 2), OTHERS)
    shifted = MEMBERS[0], MEMBERS[1] + 1
    with pytest.raises(ValueError, match="make them 0 or 1"):
        audit_membership(nn.Linear(20, 1), shifted, shifted)
    with pytest.raises(ValueError, match="label 2, but the model has 2 outputs"):
        audit_membership(nn.Linear(20, 2), shifted, shifted)
