import numpy as np

from dpadv.audit.membership import attack_scores, grade_attacks


def test_picking_the_strongest_of_many_attacks_does_not_inflate_it():
    rng = np.random.default_rng(0)
    results = [
        grade_attacks({str(name): rng.normal(size=200) for name in range(7)}, np.zeros(200, dtype=int), 0)
        for _ in range(80)
    ]
    # The best of seven by the graded figure itself would average 0.55.
    assert abs(np.mean([result.accuracy.value for result in results]) - 0.5) < 0.015
    assert np.mean([result.leak_detected for result in results]) <= 0.05


def test_a_leak_that_the_graded_half_misses_is_found_by_its_auc():
    scores = np.random.default_rng(0).normal(size=(400, 2))
    scores[0::2, 0] += 1
    result = grade_attacks({"loss": scores.ravel()}, np.zeros(800, dtype=int), 1)
    assert result.accuracy.low < 0.5
    assert (result.above_chance, result.leak_detected) == (["loss"], True)


def test_reference_models_beat_thresholds_at_low_false_positive_rates_on_50000_records():
    rng, count = np.random.default_rng(0), 50_000
    labels, is_member = np.repeat(np.arange(10), count // 10), np.tile([True, False], count // 2)
    ease = rng.normal(0, 3, count)

    def margin(trained_on):
        return np.where(trained_on, np.maximum(ease, 0) + 1, ease) + rng.normal(0, 0.5, trained_on.shape)

    logits = np.zeros((count, 10))
    logits[np.arange(count), labels] = margin(is_member) + np.log(9)
    halves = rng.random((2, count)) < 0.5
    trained_on = np.concatenate([halves, ~halves])
    result = grade_attacks(attack_scores(logits, labels, references=(margin(trained_on), trained_on)), labels, 10)

    rates = {name: attack.tpr_at_fpr["0.001"] for name, attack in result.attacks.items()}
    assert min(rates["lira"].low, rates["rmia"].low) > 10 * max(rates["confidence"].high, rates["loss"].high)
    assert result.strongest in ("lira", "rmia")


def test_a_small_or_absent_class_has_no_figure():
    labels = np.repeat([0, 2], [100, 10])
    result = grade_attacks({"confidence": np.tile([1.0, 0.0], 55)}, labels, 3, paper_protocol=True)
    assert result.pairs_per_class == [50, 0, 5]
    assert result.attacks["confidence"].per_class[0].accuracy.value == 1
    assert result.attacks["confidence"].per_class[1:] == result.paper_protocol["confidence"].per_class[1:] == [None] * 2


def test_a_handful_of_records_gives_no_figure_at_all():
    result = grade_attacks({"loss": np.tile([1.0, 0.0], 5)}, np.zeros(10, dtype=int), 1)
    attack = result.attacks["loss"]
    assert (result.strongest, attack.held_out, attack.auc, attack.roc) == (None, None, None, [])
