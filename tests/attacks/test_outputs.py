import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dpadv import FGSM, PGD, robust_accuracy
from dpadv.attacks import kl_divergence, margin, survives
from tests.attacks.forms import KEY, ONE_LOGIT, SEVERAL_CLASSES, Wrapped, fgsm, problem, weights

pytestmark = pytest.mark.filterwarnings("error::dpadv.gradients.SlowPathWarning")
ATTACK = FGSM(0.1, bounds=None)


@pytest.mark.parametrize("form", SEVERAL_CLASSES)
def test_every_form_of_a_classifier_is_attacked_alike(form):
    model, x, y = problem(4)
    x_adv = fgsm(model, x, lambda z: F.cross_entropy(z, y))
    expected, given = (model(x).argmax(1) == y) & (model(x_adv).argmax(1) == y), SEVERAL_CLASSES[form](model)
    torch.testing.assert_close(ATTACK(given, x, y), x_adv)
    assert torch.equal(survives(given, x, y, ATTACK, batch_size=59), expected) and 0.1 < expected.float().mean() < 0.8
    for attack in (PGD(0.1, 0.05, 2, "l2", None, restarts=2), PGD(0.1, 0.05, 2, "l2", None, loss=margin)):
        torch.testing.assert_close(attack(given, x, y, key=KEY), attack(model, x, y, key=KEY))


@pytest.mark.parametrize("form", ONE_LOGIT)
def test_one_logit_has_its_exact_robust_accuracy(form):
    model, x, y = problem(1)
    gap, given = model(x)[:, 0] * (2 * y - 1), ONE_LOGIT[form](model)
    robust = gap > 0.1 * weights(model).abs().sum()
    assert robust_accuracy(given, x, y, None) == 0.9 and 0.3 < robust.float().mean() < 0.8
    torch.testing.assert_close(ATTACK(given, x, y), x - 0.1 * (2 * y[:, None] - 1) * weights(model).sign())
    for attack in (ATTACK, PGD(0.1, 0.1, 3, bounds=None, restarts=2), FGSM(0.1, bounds=None, loss=margin)):
        assert torch.equal(survives(given, x, y, attack, batch_size=59), robust)


def test_logits_that_happen_to_lie_between_0_and_1_stay_logits():
    assert survives(lambda x: 0.01 * x.sum(1) + 0.2, torch.rand(5, 3), [1] * 5, None).all()


@pytest.mark.parametrize("scale", [30, 3000])
@pytest.mark.parametrize("form", ["plain", "softmax", "log-softmax", "log of softmax", "guarded log"])
@pytest.mark.parametrize("one_hot", [False, True])
def test_a_saturated_softmax_hides_no_gradient(form, scale, one_hot):
    model, x, y = problem(2)
    expected = ATTACK(model, x, y)
    for param in model[1].parameters():
        param.data *= 10 * scale
    assert torch.equal(ATTACK(SEVERAL_CLASSES[form](model), x, F.one_hot(y) if one_hot else y), expected)


@pytest.mark.parametrize("form", ["plain", "sigmoid", "flat sigmoid", "clamped sigmoid"])
def test_a_saturated_sigmoid_hides_no_gradient(form):
    model, x, y = problem(1)
    expected = ATTACK(model, x, y)
    for param in model[1].parameters():
        param.data *= 1e4
    assert torch.equal(ATTACK(ONE_LOGIT[form](model), x, y), expected)


@pytest.mark.parametrize(("outputs", "form"), [(4, "softmax"), (4, "dict"), (4, "tuple"), (1, "sigmoid"), (1, "flat")])
def test_trades_takes_the_clean_outputs_as_the_model_gives_them(outputs, form):
    model, x, y = problem(outputs)
    given = (SEVERAL_CLASSES | ONE_LOGIT)[form](model)
    attack = PGD(0.3, 0.1, 3, bounds=None, loss=kl_divergence)
    torch.testing.assert_close(attack(given, x, given(x), key=KEY), attack(model, x, model(x), key=KEY))
    assert robust_accuracy(given, x, y, attack, key=KEY) < 0.85


def test_a_function_leaves_the_modules_that_it_calls_as_they_were():
    model = nn.Sequential(nn.Linear(20, 4), nn.BatchNorm1d(4), nn.Dropout())
    _, x, y = problem(4)
    assert torch.equal(ATTACK(lambda x: model(2 * x), x, y), fgsm(model.eval(), 2 * x, ce(y), 0.2) / 2)
    model.train()
    robust_accuracy(lambda x: model(x), x, y, ATTACK)
    assert all(layer.training for layer in model.modules()) and model[1].num_batches_tracked == 0


def ce(y):
    return lambda logits: F.cross_entropy(logits, y)


def test_tensors_made_in_inference_mode_are_attacked_and_kept():
    _, x, y = problem(4)
    with torch.inference_mode():
        weight, model = torch.randn(20, 4), nn.Sequential(nn.Linear(20, 4), nn.BatchNorm1d(4))
        x_adv = ATTACK(lambda x: x @ weight, x, y)
        assert robust_accuracy(model, x, y, ATTACK) < robust_accuracy(model, x, y, None)
    assert torch.equal(x_adv, fgsm(lambda x: x @ weight.clone(), x, ce(y)))
    assert all(tensor.is_inference() for tensor in (*model.parameters(), *model.buffers()))


def test_a_function_that_mixes_rows_cannot_let_one_change_another():
    model, x, y = problem(4)
    before = ATTACK(lambda x: model(x * x.max()), x, y)
    x[0] = 50
    assert torch.equal(ATTACK(lambda x: model(x * x.max()), x, y)[1:], before[1:])


def test_outputs_that_cannot_be_read_are_refused():
    model, x, y = problem(4)
    other = nn.Linear(20, 9)
    for given, message in [
        (lambda x: (other(x), model(x)), "each could be its logits"),
        (lambda x: {"a": model(x), "b": other(x)}, "each could be its logits"),
        (Wrapped(model, lambda z, h: z.argmax(1)), "not the classes"),
        (Wrapped(model, lambda z, h: z.detach()), "no gradient"),
        (Wrapped(model, lambda z, h: None), "no tensor of logits"),
        (model.state_dict(), "cannot be called"),
    ]:
        with pytest.raises(ValueError, match=message):
            ATTACK(given, x, y)


@pytest.mark.parametrize("gap", [25.0, 500.0])
@pytest.mark.parametrize("outputs", [1, 2])
def test_torchs_own_losses_do_not_saturate_either(outputs, gap):
    model, x, y = nn.Linear(20, outputs), torch.randn(9, 20), torch.ones(9, dtype=torch.int64)
    model.bias.data[-1] += gap
    loss, given = (nn.CrossEntropyLoss, y) if outputs == 2 else (nn.BCEWithLogitsLoss, y[:, None].float())
    x_adv = FGSM(0.1, bounds=None, loss=loss(reduction="none"))(model, x, given)
    assert torch.equal(x_adv, ATTACK(model, x, y)) and (x_adv != x).all()


def test_branches_may_end_in_different_ops():
    model, x, y = problem(4)
    branching = Wrapped(model, lambda z, h: z if h.sum() > 0 else z.softmax(1))
    attack = PGD(0.3, 0.1, 3, bounds=None)
    torch.testing.assert_close(attack(branching, x, y, key=KEY), attack(model, x, y, key=KEY))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("how", ["script", "export"] if hasattr(torch.jit, "script") else ["export"])
def test_a_saved_program_that_returns_probabilities(how):
    model, x, y = problem(1)
    program = nn.Sequential(model, nn.Sigmoid())
    if how == "script":
        program = torch.jit.script(program)
    else:
        program = torch.export.export(program, (x,), dynamic_shapes=({0: torch.export.Dim.AUTO},)).module()
    assert torch.equal(survives(program, x, y, ATTACK), survives(model, x, y, ATTACK))


@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize("gap", [0.0, 25.0, 200.0])
def test_trades_leaves_the_clean_input_however_confident_the_model(outputs, gap):
    model, x = nn.Linear(20, outputs), torch.randn(9, 20)
    model.bias.data[-1] += gap
    predicted = model(x).argmax(1) if outputs == 2 else model(x) > 0
    x_adv = PGD(0.1, 0.05, 3, bounds=None, random_start=False, loss=kl_divergence)(model, x, model(x))
    torch.testing.assert_close(x_adv, ATTACK(model, x, predicted))
