"""Labels by id: the bookkeeping, what they teach, and the saved state."""

import copy
import io
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import clusters
import ofu
from clusters import accuracy, holds, online, play, sample
from ofu.core import rows, teaching
from ofu.core.review import similarity
from ofu.core.sampling import in_sample, skipped_as_hard


def test_every_label_is_counted_once_and_a_change_replaces_the_score():
    adapter, (x, _) = online("source"), sample(4)
    predicted = adapter(x, ids=["a", "b", 7, Path("café")]).argmax(1)
    assert adapter.last.ids == ["a", "b", 7, "café"]
    wrong = (predicted + 1) % 4
    first = adapter.label(["cafe\u0301", "7", "b", "a", "nobody"], [*wrong.flip(0).tolist(), 0])
    assert first.counts() == {"accepted": 4, "repeated": 0, "changed": 0, "unknown": 1, "expired": 0}
    assert adapter.signals["accuracy"] == adapter.signals["accuracy_high"] == 0
    second = adapter.label(["a", "b"], [clusters.NAMES[predicted[0]], wrong[1]])
    assert (second.changed, second.repeated) == (1, 1)
    assert adapter.signals["accuracy"] == 0.25
    assert adapter.signals["labels"] == 4


@pytest.mark.parametrize("name", [int, "frame {}".format])
def test_ids_expire_but_those_from_review_do_not(name):
    adapter, (x, _) = online(label_memory=100), sample(2500)
    ids = [name(row) for row in range(2500)]
    adapter(x[:50], ids=ids[:50])
    (asked,) = adapter.review(1)
    adapter(x[50:], ids=ids[50:])
    other = ids[0] if asked != ids[0] else ids[1]
    receipt = adapter.label([asked, other, ids[2399], ids[2400], name(2500)], [0] * 5)
    assert (receipt.accepted, receipt.expired, receipt.unknown) == (2, 2, 1)
    assert adapter.label([asked], [0]).repeated == 1


def test_an_id_used_twice_names_the_later_image_and_is_reviewed_once():
    adapter = online("source")
    adapter(3 * clusters.MEANS[:2], ids=["latest", "latest"])
    assert adapter.review(5) == ["latest"]
    adapter.label(["latest"], [1])
    assert adapter.by_class(last=1)[1].precision == (1, 1, 1)
    adapter(clusters.MEANS[:1], ids=["latest"])
    assert adapter.review(5) == []


def test_a_label_reaches_the_reviewed_image_though_its_id_has_come_round_again():
    adapter, (x, y) = online("source"), sample(200)
    right = adapter(x, ids=range(200)).argmax(1) == y
    asked = adapter.review(200)
    adapter(sample(200, seed=1)[0], ids=range(200))
    adapter.label(asked, y[asked])
    assert adapter.signals["accuracy"] == pytest.approx(right.float().mean().item(), abs=0.03)


def test_none_takes_a_label_back_with_all_that_it_did():
    adapter, (x, y) = online(), sample(400)
    adapter(x[:300])
    signals, logits = adapter.signals, adapter.predict(x[300:])
    adapter.label(range(40), (y[:40] + 1) % 4, random=True)
    assert adapter.signals["accuracy"] < 0.5
    assert not torch.allclose(adapter.predict(x[300:]), logits)
    assert adapter.label(range(40), [None] * 40).changed == 40
    assert torch.equal(adapter.predict(x[300:]), logits)
    assert all(adapter.signals[name] == pytest.approx(value) for name, value in signals.items())


@pytest.mark.parametrize("method", ["fth", "auto"])
def test_what_labels_taught_ends_with_the_shift(method):
    adapter, (x, y) = online(method), sample(600)
    swapped = x[:, [1, 0, *range(2, 12)]] + 4 * torch.eye(12)[-1]
    play(adapter, (swapped, y))
    asked = adapter.review(60)
    adapter.label(asked, y[asked])
    assert accuracy(adapter.predict(swapped), (x, y)) > 0.7
    clean = sample(1500, seed=1)
    truth = accuracy(play(adapter, clean, size=100), clean)
    assert truth > accuracy(clusters.model()(clean[0]), clean) - 0.01
    assert holds(adapter, truth)


@pytest.mark.parametrize("method", ["fth", "auto"])
@pytest.mark.parametrize("reviewed", [False, True])
def test_sending_back_only_the_mistakes_does_no_harm(method, reviewed):
    alerts, answers = [], []
    adapter, (x, y) = online(method, on_alert=alerts.append), sample(1500)
    for part in x.split(100):
        answers += adapter(part).argmax(1).tolist()
        looked_at = adapter.review(30) if reviewed else adapter.last.ids
        wrong = [row for row in looked_at if answers[row] != y[row]]
        adapter.label(wrong, y[wrong])
    truth = (torch.tensor(answers) == y)[-1000:].float().mean().item()
    assert adapter.signals["labels"] > 20
    assert truth > accuracy(clusters.model()(x), (x, y)) - 0.01
    assert holds(adapter, truth)
    assert adapter.signals["accuracy"] == pytest.approx(truth, abs=0.03)
    assert (adapter.verdict, alerts) == ("unknown", [])


def test_labels_are_a_sample_only_if_the_caller_vouches_for_them():
    adapter, stream = online("source"), clusters.with_a_new_look(1000)
    truth, before = accuracy(play(adapter, stream, size=250), stream), adapter.signals["accuracy"]
    adapter.label(range(0, 1000, 5), stream[1][::5])
    assert adapter.signals["accuracy"] == pytest.approx(before, abs=0.03)
    assert holds(adapter, truth)
    adapter.label(range(0, 1000, 5), stream[1][::5], random=True)
    assert adapter.signals["accuracy"] == pytest.approx(truth, abs=0.03)
    assert holds(adapter, truth)


def test_a_label_teaches_however_late_it_comes_within_the_memory():
    adapter, (x, y) = online(), clusters.with_a_new_look(3500)
    play(adapter, (x[:3000], y), size=500)
    before = accuracy(adapter.predict(x[3000:]), (x, y[3000:]))
    adapter.label(range(200), y[:200])
    assert accuracy(adapter.predict(x[3000:]), (x, y[3000:])) > before + 0.06


@pytest.mark.parametrize(
    "labels",
    [["ant", " cat"], np.array([0, 2]), torch.tensor([0.0, 2.0]), ("0", "2"), torch.eye(4)[[0, 2]]],
)
def test_forms_of_labels(labels):
    adapter = online()
    adapter(sample(2)[0])
    assert adapter.label(np.arange(2), labels).accepted == 2
    assert adapter.label([0, 1], [0, 2]).repeated == 2


@pytest.mark.parametrize(
    ("ids", "labels", "message"),
    [
        ([0, 1], [0, 4], "from 0 to 3"),
        ([0, 1], [0, float("nan")], "from 0 to 3"),
        ([0, 1], ["ant", "catt"], "Did you mean 'cat'"),
        ([0, 1], [0], "2 ids and 1 labels"),
        ([0, 1.5], [0, 0], "string or an integer"),
        ({0, 1}, [0, 0], "in order"),
    ],
)
def test_a_faulty_call_takes_no_label(ids, labels, message):
    adapter = online()
    adapter(sample(2)[0])
    with pytest.raises(ofu.OfuError, match=message):
        adapter.label(ids, labels)
    assert adapter.signals["labels"] == 0


def test_review_gives_each_usable_image_once_and_the_doubtful_first():
    adapter, (x, _) = online(), sample(200)
    x[5] = torch.nan
    with pytest.warns(ofu.OfuWarning):
        confidence = adapter(x).softmax(1).amax(1)
    adapter.label([6], [0])
    first = adapter.review(10)
    assert confidence[first].mean() < confidence.nanmean() - 0.1
    assert sorted(first + adapter.review(1000)) == [row for row in range(200) if row not in (5, 6)]
    assert adapter.review(1) == []


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fth", "lame"])
def test_labels_mend_a_mistake_and_reach_no_earlier_prediction(method):
    stream = clusters.with_a_new_look(1500)
    plain, taught = (play(online(method), stream, share=share) for share in (0, 0.1))
    assert torch.equal(plain[:150], taught[:150])
    assert accuracy(taught, stream, 500) > accuracy(plain, stream, 500) + 0.06


def test_labels_leave_the_frozen_method_frozen():
    stream = clusters.with_a_new_look(400)
    assert torch.equal(play(online("source"), stream, share=0.2), clusters.model()(stream[0]))


def test_labels_teach_the_class_mix_and_the_calibration():
    adapter, (x, y) = online(), sample(600, prior=(8, 1, 1, 0), signal=0.3)
    adapter(x[:400])
    before, prior = adapter.predict(x[400:]), adapter.prior
    adapter.label(range(400), y[:400])
    assert abs(adapter.prior[0] - 0.8) < abs(prior[0] - 0.8) / 3
    losses = [nn.functional.cross_entropy(logits, y[400:]) for logits in (before, adapter.predict(x[400:]))]
    assert losses[1] < 0.7 * losses[0]


def test_the_residual_is_where_the_posterior_is_flat():
    draws = torch.Generator().manual_seed(0)
    units, logits = (
        nn.functional.normalize(torch.randn(12, 3, generator=draws)),
        torch.randn(12, 3, generator=draws),
    )
    kernel, given = similarity(units, units) + 0.1 * torch.eye(12), torch.eye(3).repeat(4, 1)
    residual = (kernel @ teaching.mode(kernel, logits, given)).requires_grad_()
    chance = ((logits + residual).softmax(1) * given).sum(1) * 0.8 + 0.2 / 3
    (chance.log().sum() - (residual * torch.linalg.solve(kernel, residual)).sum() / 2).backward()
    assert residual.grad.abs().max() < 2e-3


def test_many_classes_and_wide_features_are_taught_in_little_memory():
    draws = torch.Generator().manual_seed(0)
    head = nn.Linear(1500, 300, bias=False)
    head.weight.data = torch.randn(300, 1500, generator=draws) / 1500**0.5
    x = 6 * head.weight.data[7] + 0.05 * torch.randn(60, 1500, generator=draws)
    x[1::2] -= 12 * head.weight.data[7]
    adapter = ofu.Online(nn.Sequential(head), "lame")
    assert (adapter(x)[::2].argmax(1) == 7).all()
    adapter.label(range(0, 40, 2), [299] * 20)
    assert (adapter.predict(x[40::2]).argmax(1) == 299).all()
    assert size_of(adapter.state_dict()) < 1.5e6


def test_folding_keeps_inner_products():
    x = nn.functional.normalize(torch.rand(20, 2000, generator=torch.Generator().manual_seed(0)))
    folded = rows.unpack(rows.pack(rows.folded(x)))
    assert (folded @ folded.T - x @ x.T).abs().max() < 0.2


def size_of(state):
    file = io.BytesIO()
    torch.save(state, file)
    return file.tell()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fth", "auto"])
def test_reading_and_resuming_change_nothing(method, tmp_path):
    x, y = sample(420, signal=0.6)

    def run(disturbed):
        adapter, results, asked = online(method), [], []
        for step, part in enumerate(x.split(7)):
            results.append(adapter(part))
            if disturbed:
                flags = adapter.last.unfamiliar
                assert adapter.signals["unfamiliar"] >= flags.sum() / 1000
            if disturbed and step % 13 == 3:
                adapter.save(tmp_path / "state.ckpt")
                adapter = copy.deepcopy(ofu.Online.load(tmp_path / "state.ckpt", clusters.model()))
            if step % 10 == 9:
                adapter.label(asked, y[asked])
                asked = adapter.review(9)
        return torch.cat(results), asked, adapter.signals

    plain, disturbed = run(False), run(True)
    assert torch.equal(plain[0], disturbed[0])
    assert plain[1:] == disturbed[1:]


@pytest.mark.slow
def test_the_state_stops_growing():
    adapter, sizes, (x, y) = online(label_memory=2000), [], sample(1000)
    for _ in range(8):
        adapter(x)
        asked = adapter.review(500)
        adapter.label(asked[:100], y[[row % 1000 for row in asked[:100]]])
        sizes.append(size_of(adapter.state_dict()))
    assert sizes[-1] < 1.01 * sizes[4]


def test_a_residual_earns_its_strength_only_on_other_stretches_of_the_stream():
    """Two groups of images, in which the labels contradict the logits always, or only for a while."""
    groups = torch.arange(90) % 2
    kernel, logits = 0.1 * (groups[:, None] == groups).float(), torch.zeros(90, 2)
    lasting, passing = torch.eye(2)[groups], torch.eye(2)[(groups + torch.arange(90) // 30) % 2]
    assert teaching.earned(kernel, kernel, logits, lasting) > 1.5
    assert teaching.earned(kernel, kernel, logits, passing) < 0.25
    assert teaching.earned(kernel[:4, :4], kernel[:4, :4], logits[:4], passing[:4]) == 1


@pytest.mark.parametrize("seed", range(3))
def test_sending_back_only_one_class_does_not_teach_that_class_for_all(seed):
    adapter, (x, y), right = online("auto"), sample(1500, seed, signal=0.5), 0
    for part, labels in zip(x.split(100), y.split(100), strict=True):
        right += int((adapter(part).argmax(1) == labels).sum())
        ids = [name for name, label in zip(adapter.last.ids, labels, strict=True) if label == 0]
        adapter.label(ids, y[ids])
    assert right / 1500 > accuracy(clusters.model()(x), (x, y), 1500) - 0.03


def test_reviewers_who_only_confirm_prove_nothing():
    adapter, stream = online("auto"), sample(1000, signal=0.5)
    logits = []
    for part in stream[0].split(100):
        logits.append(adapter(part))
        answers = torch.cat(logits).argmax(1)
        confirmed = [name for name in adapter.review(20) if answers[name] == stream[1][name]]
        adapter.label(confirmed, stream[1][confirmed])
    assert adapter.verdict == "unknown"
    assert holds(adapter, accuracy(torch.cat(logits), stream))


@pytest.mark.parametrize("wanted", [[0], [1, 2]])
@pytest.mark.parametrize("seed", range(3))
def test_reviewers_who_label_only_some_classes_do_no_harm_and_prove_nothing(wanted, seed):
    adapter, stream, logits = online("auto"), sample(1500, seed), []
    for part in stream[0].split(100):
        logits.append(adapter(part))
        ids = [name for name in adapter.review(20) if stream[1][name] in wanted]
        adapter.label(ids, stream[1][ids])
    truth = accuracy(torch.cat(logits), stream)
    assert truth > accuracy(clusters.model()(stream[0]), stream) - 0.02
    assert holds(adapter, truth) and adapter.verdict == "unknown"
    gain = truth - accuracy(clusters.model()(stream[0]), stream)
    assert adapter.signals["gain_low"] - 1e-6 <= gain <= adapter.signals["gain_high"] + 1e-6
    count = int((stream[1] == wanted[0]).sum())
    assert adapter.by_class()[wanted[0]].count.value == pytest.approx(count, rel=0.15)


@pytest.mark.parametrize("classes", [2, 10, 300])
@pytest.mark.parametrize("habit", ["at random", "some days"])
def test_skipping_that_ignores_the_class_keeps_the_sample(classes, habit):
    kept = 0
    for seed in range(100):
        rng = np.random.default_rng(seed)
        days = [rng.choice(classes, 55, p=rng.dirichlet(np.ones(classes))) for _ in range(5)]
        labels = np.concatenate(days)
        answers = np.where(rng.random(275) < 0.8, labels, rng.integers(classes, size=275))
        skipped = rng.random(275) < 0.7 if habit == "at random" else np.arange(275) // 55 % 2 == 1
        columns = {"label": np.where(skipped, rows.NONE, labels), "prediction": answers}
        columns |= {"reviewed": np.ones(275, bool), "vouched": np.zeros(275, bool)}
        due = torch.zeros(275, dtype=torch.bool)
        found = in_sample({name: torch.from_numpy(column) for name, column in columns.items()}, due)
        kept += found.sum() == (~skipped).sum()
    assert kept >= 98


@pytest.mark.parametrize("seed", range(3))
def test_the_interval_allows_for_reviewers_who_skip_the_hard_images(seed):
    adapter, stream, rng = online("source"), sample(1000, seed, signal=0.5), np.random.default_rng(seed)
    logits = play(adapter, stream, size=250)
    right = logits.argmax(1) == stream[1]
    ids = [name for name in adapter.review(300) if right[name] or rng.random() < 0.3]
    adapter.label(ids, stream[1][ids])
    assert holds(adapter, accuracy(logits, stream))


@pytest.mark.parametrize("share", [0.05, 0.5])
def test_skipping_at_random_is_seldom_taken_for_skipping_the_hard_images(share):
    draws, always, alarms = torch.Generator().manual_seed(0), torch.ones(200, dtype=torch.bool), 0
    for _ in range(400):
        given, chance = torch.rand(200, generator=draws) > share, 1 - torch.rand(200, generator=draws) ** 8
        columns = {"label": torch.where(given, 0, rows.NONE), "chance": chance}
        alarms += skipped_as_hard(columns | {"reviewed": always, "sample": given}, ~always).any()
    assert alarms <= 16


def test_reviewers_who_label_only_the_commonest_class_give_no_sample():
    answers, always = (torch.arange(200) % 10 == 5).long(), torch.ones(200, dtype=torch.bool)
    labels = torch.where(answers == 0, 0, rows.NONE)
    labels[5] = 0
    columns = {"label": labels, "prediction": answers, "reviewed": always, "vouched": ~always}
    assert not in_sample(columns, ~always).any()


def test_images_that_still_await_their_turn_have_not_been_skipped():
    adapter, (x, y) = online("source"), sample(300, prior=(1, 0, 0, 0), signal=0.3)
    adapter(x)
    asked = adapter.review(30)
    adapter.label(asked, y[asked])
    before = adapter.signals
    adapter.review(30)
    width = adapter.signals["accuracy_high"] - adapter.signals["accuracy_low"]
    assert width == pytest.approx(before["accuracy_high"] - before["accuracy_low"], abs=0.03)
