"""Slices' rules and packed rows: their odds, their fill, and how they go with other options."""

import itertools
import pickle

import jax
import numpy as np
import pytest

import rltask
from rltask import Ragged, ReplayStore, Stack, Trajectory
from rltask.device import prefetch
from rltask.samplers import Draw, Keys, Passes, Prioritized, Sampler, Uniform, Weighted
from rltask.store.drawing import plan
from tests.helpers import assert_same, distinct, episode, everything, task_of, write


def store_of(*lengths, **options):
    store = ReplayStore(seed=0, **options)
    for number, steps in enumerate(lengths):
        store.add(episode(number, steps, terminated=True), 0)
    return store


def spelled(stream):
    rows = (pair for batch in stream for pair in zip(batch.actions, batch.mask > 0, strict=True))
    return " ".join("".join(map(str, row[mask])) for row, mask in rows).strip()


@pytest.mark.parametrize(
    ("steps", "length", "starts", "stride", "expected"),
    [
        (5, 3, "inside", 1, "012 123 234"),
        (5, 3, "any", 1, "012 123 234 34 4"),
        (5, 3, "fair", 1, "0 01 012 123 234 34 4"),
        (7, 4, "inside", 2, "0123 2345 456"),
        (7, 4, "fair", 2, "01 0123 2345 456 6"),
        (7, 3, "fair", None, "012 345 6"),
    ],
)
def test_a_pass_gives_the_slices_of_a_rule(gather, steps, length, starts, stride, expected):
    options = {"starts": starts, "stride": stride, "sampler": Passes(shuffle=False)}
    assert spelled(store_of(steps).slices(4, length, **options)) == expected


def is_even(batch, values):
    """A chi-square test that each value comes as often as any other, at a level of about 0.001.

    Rows are independent, but their columns are not. So it is Hotelling's, on each row's counts.
    """
    real = getattr(batch, "segments", batch.mask) > 0
    counts = ((batch.observations[..., None] == values) & real[..., None]).sum(axis=1)
    assert counts.sum() == real.sum()
    excess = counts[:, 1:] - counts[:, :1]
    mean, spread = excess.mean(axis=0), np.cov(excess.T)
    n = np.linalg.matrix_rank(spread, 1e-9)  # Some steps always come together.
    statistic = len(excess) * mean @ np.linalg.pinv(spread, 1e-9) @ mean
    return statistic < n * (1 - 2 / (9 * n) + 3.1 * (2 / (9 * n)) ** 0.5) ** 3


@pytest.mark.parametrize("sampler", [Uniform(), Weighted(lambda items: items.counts > 0)], ids=repr)
@pytest.mark.parametrize(
    ("view", "options", "expected"),
    [
        ("slices", {"starts": "fair"}, True),
        ("slices", {"starts": "fair", "stride": 2}, True),
        ("packed", {}, True),
        ("packed", {"include_final_state": True}, True),
        ("slices", {"starts": "any"}, False),
        ("slices", {}, False),
    ],
    ids=str,
)
def test_fair_slices_and_packed_rows_make_all_positions_equally_likely(
    sampler, view, options, expected
):
    store = store_of(9, 1, 2, 17, 6, 3, max_replay_steps=35)
    more = options.get("include_final_state", 0)
    values = np.hstack([t.to_np().observations[: len(t) - 1 + more] for t in store.trajectories()])
    batch = next(getattr(store, view)(10_000, 6, sampler=sampler, **options))
    assert is_even(batch, values) == expected


def test_a_weight_multiplies_the_odds_of_its_trajectorys_positions_in_packed_rows():
    sampler = Weighted(lambda items: [1, 0, 3])
    batch = next(store_of(7, 4, 2).packed(20_000, 9, sampler=sampler))
    shares = np.bincount(batch.actions.ravel() // 100) / batch.mask.size
    np.testing.assert_allclose(shares, [7 / 13, 0, 6 / 13], atol=0.01)


def test_a_pass_of_whole_trajectories_fills_97_percent_of_its_rows():
    lengths = np.random.default_rng(0).lognormal(np.log(51.2) - 0.32, 0.8, 1500)
    store = ReplayStore(seed=0)
    for number, steps in enumerate(lengths.round().clip(1, 512).astype(int)):
        rows = np.full(steps + 1, number)
        store.add(Trajectory.from_arrays(rows, rows[1:], rows[1:], terminated=True), 0)
    batches = list(store.packed(4, 512, whole=True, sampler=Passes()))
    numbers = np.hstack([batch.actions[batch.first] for batch in batches])
    assert sorted(numbers) == list(range(1500))
    assert sum(batch.mask.sum() for batch in batches) == store.n_steps
    assert np.mean([batch.mask for batch in batches]) >= 0.97
    assert next(store.packed(64, 512, whole=True)).mask.mean() >= 0.93


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("n", [2, 7])
def test_the_shards_of_a_packed_pass_have_each_step_once(whole, n):
    store = store_of(3, 1, 4, 2, 4)
    streams = [store.packed(2, 4, whole=whole, sampler=Passes(2, shard=(i, n))) for i in range(n)]
    given = np.hstack([batch.actions[batch.mask > 0] for s in streams for batch in s])
    assert sorted(given) == sorted([*everything(store).actions] * 2)


@pytest.mark.parametrize("whole", [False, True])
def test_a_packed_pass_leaves_out_what_leaves_before_its_turn(gather, whole):
    store = store_of(4, 4, 4, 4, max_replay_steps=16)
    stream = store.packed(1, 4, whole=whole, sampler=Passes(shuffle=False))
    assert next(stream).actions.tolist() == [[0, 1, 2, 3]]
    for number in range(7, 10):
        store.add(episode(number, 3), 0)
    assert [batch.actions.tolist() for batch in stream] == [[[300, 301, 302, 303]]]


def test_keys_begin_packed_rows_and_one_that_names_nothing_gives_padding(gather):
    store = store_of(3, 2)
    keys = everything(store).keys[[2, 0, 4]] * np.uint32([[1], [0], [1]])
    [batch] = store.packed(4, 5, sampler=Keys(keys), include_final_state=True)
    assert batch.observations[:, :2].tolist() == [[2, 3], [0, 0], [101, 102], [0, 0]]
    assert (batch.weights.tolist(), (batch.segments > 0).sum(1).tolist()) == (
        [1, 0, 1, 0],
        [5, 0, 5, 0],
    )


# ---- each new option, with each other one ----

OPTIONS = {
    "any": ("slices", {"starts": "any"}),
    "fair": ("slices", {"starts": "fair", "stride": 1}),
    "stride": ("slices", {"stride": 2}),
    "burn_in": ("slices", {"burn_in": 2}),
    "once": ("slices", {"burn_in": 1, "once": ["observations/x", "extras"]}),
    "packed": ("packed", {}),
    "final": ("packed", {"include_final_state": True}),
    "whole": ("packed", {"whole": True, "include_final_state": True}),
}
PARTNERS = {
    "trajectory": {"sampler": Uniform("trajectory")},
    "newest": {"sampler": Uniform(newest=8)},
    "weighted": {"sampler": Weighted(lambda items: items.total_returns + 1)},
    "passes": {"sampler": Passes(2)},
    "prioritized": {"sampler": Prioritized()},
    "keys": {},
    "first axis": {"stack": Stack(3, fields=("observations", "extras"))},
    "last axis": {"stack": Stack(2, "zeros", -1, ("observations", "actions"))},
    "fields": {"fields": ["observations/x", "extras/text", "step_numbers"]},
    "shape": {"batch_size": (2, 3)},
    "epochs": {"epochs": [-1]},
    "one": {"length": 1},
    "threads": {"batch_size": 700},
    "mapped": {},
    "loaded": {},
    "pickled": {},
}
REFUSED = set(itertools.product(["fair", "whole"], ["prioritized", "keys"]))


def varied(lengths):
    """Returns a store of nested, text and Ragged fields, with discounts and an open episode."""
    store = ReplayStore(seed=0)
    for number, steps in enumerate(lengths, 1):
        seen = [
            {"x": np.full(2, 100 * number + t, "f4"), "y": (t, f"o{number}{t}")}
            for t in range(steps + 1)
        ]
        (writer := store.writer()).reset(seen[0])
        for t in range(steps):
            extras = {"text": f"e{number}{t}", "ids": Ragged(range(t % 3 + 1))}
            extras["rnn"], ends = np.float32([t, number]), t == steps - 1 and number < len(lengths)
            options = {"extras": extras, "discount": 0.5 + t % 2 / 2, "epoch": number // 3}
            writer.step(number + t, t, seen[t + 1], terminated=ends, **options)
    return store, writer


def assert_is_as_read(store, batch, options):
    """Each member is what `read` gives at the batch's keys, and then at each final state."""
    is_step, once = batch.mask > 0, options.get("once", ())
    is_final = (getattr(batch, "segments", batch.mask) > 0) & ~is_step
    same = {name: options.get(name) for name in ("stack", "ragged_size")}
    read = store.read(batch.keys, **same)
    firsts = np.take_along_axis(batch.keys, is_step.argmax(-1)[..., None, None], -2)[..., 0, :]
    first = store.read(firsts, **same) if once else None
    finals = store.read(np.roll(batch.keys, 1, -2), 1, **same)
    has_step_before = is_final & ~getattr(batch, "first", is_final)
    assert is_step.any()
    for name in set(batch._fields) & set(read._fields):
        paths = jax.tree_util.tree_leaves_with_path(getattr(batch, name))
        for path, leaf in paths:
            joined = f"{name}/{jax.tree_util.keystr(path, simple=True, separator='/')}"

            def of(other, name=name, path=path):
                return dict(jax.tree_util.tree_leaves_with_path(getattr(other, name)))[path]

            if name in once or joined in once:
                assert_same(leaf, of(first))
            elif name in ("observations", "step_numbers"):
                assert_same(leaf[~is_final], of(read)[~is_final])
                assert_same(leaf[has_step_before], of(finals)[has_step_before])
            else:
                assert_same(leaf, of(read))


@pytest.mark.parametrize("partner", PARTNERS)
@pytest.mark.parametrize("option", OPTIONS)
def test_each_option_goes_with_each_other(option, partner, tmp_path, monkeypatch):
    view, options = OPTIONS[option]
    options = {"batch_size": 6, "length": 6, "ragged_size": 3} | options | PARTNERS[partner]
    if (option, partner) == ("whole", "one"):
        options["include_final_state"] = False
    monkeypatch.setattr(plan, "_SHARED_FROM", 0 if partner == "threads" else plan._SHARED_FROM)
    batches = []
    for native in "10":
        monkeypatch.setenv("RLTASK_NATIVE", native)
        store, writer = varied([1, 1, 1] if (option, partner) == ("whole", "one") else [5, 1, 3, 4])
        if partner == "keys":
            options["sampler"] = Keys(everything(store).keys[::-2])
        if (option, partner) in REFUSED:
            with pytest.raises(rltask.Error, match=r"(starts='fair'|whole=True), but .* Use "):
                getattr(store, view)(**options)
            return
        twin = None
        if partner in ("mapped", "loaded", "pickled"):
            writer.close()
            next(getattr(store, view)(**options))
            store.save(path := tmp_path / f"{native}.pkl")
            twin = pickle.loads(pickle.dumps(store)) if partner == "pickled" else None
            twin = twin or ReplayStore.load(path, mmap=partner == "mapped")
        stream = getattr(store, view)(**options)
        batches.append(batch := next(stream))
        assert f"mask: float32{list(batch.mask.shape)}" in repr(stream)
        assert "mask" in repr(batch)
        if twin:
            assert_same(next(getattr(twin, view)(**options)), batch)
    assert_same(*batches)
    assert_same(pickle.loads(pickle.dumps(batch)), batch)
    assert_is_as_read(store, batch, options)
    assert (batch.actions is None) == ("fields" in options)


@pytest.mark.parametrize("option", OPTIONS)
def test_prefetch_gives_the_same_batches(option):
    view, options = OPTIONS[option]
    make = lambda: getattr(store_of(5, 1, 3), view)(2, 6, sampler=Passes(2), **options)  # noqa: E731
    options = options | ({"once": ["observations"]} if "once" in options else {})
    ahead, plain = list(prefetch(make())), list(make())
    assert [type(batch) for batch in ahead] == [type(batch) for batch in plain]
    jax.tree_util.tree_map(np.testing.assert_array_equal, ahead, plain)


# ---- refusals and failures ----


@pytest.mark.parametrize(
    ("view", "options", "words"),
    [
        ("slices", {"starts": "all"}, "starts='all', but .*'fair'"),
        ("slices", {"stride": 0}, "stride=0, but .*1"),
        ("slices", {"stride": 1.5}, "stride=1.5, but .*integer"),
        ("slices", {"stride": 2**70}, "stride=1180591620717411303424, but"),
        ("slices", {"burn_in": -1}, "burn_in=-1, but .*0"),
        ("slices", {"burn_in": None}, "burn_in=None, but .*integer"),
        ("slices", {"burn_in": 2**31 - 1}, "2147483650"),
        ("slices", {"once": "extras"}, "once='extras', but it must be a list of paths"),
        ("slices", {"once": ["mask"]}, r"once=\['mask'\], but .*'observations'"),
        ("slices", {"once": ["extras/rn"]}, "once=.*'extras/rnn'"),
        ("packed", {"whole": "yes"}, "whole='yes', but .*True"),
        ("packed", {"include_final_state": None}, "include_final_state=None, but .*True"),
        ("packed", {"length": 0}, "length=0, but .*1"),
        ("packed", {"fields": ["last_observations"]}, "fields=.*no 'last_observations'"),
        ("packed", {"sampler": "uniform"}, "sampler='uniform', but .*Uniform"),
        ("queue", {"packed": True, "length": 1, "max_steps": 9}, "length=1, but .*observation"),
        ("queue", {"packed": True, "max_steps": 5}, "max_steps=5, but .* 6 steps"),
    ],
)
def test_a_bad_argument_is_refused_as_the_stream_is_made(view, options, words):
    store, _ = varied([2])
    with pytest.raises(rltask.Error, match=words):
        getattr(store, view)(**{"batch_size": 2, "length": 3} | options)


class Faulty(Sampler):
    """Is interrupted in one of its draws."""

    def __init__(self, turn=None, weights=None):
        self.turn, self.weights, self.calls = turn, weights, itertools.count()

    def draw(self, items, generator, n):
        drawn = Uniform().draw(items, generator, n)
        if next(self.calls) == self.turn:
            raise KeyboardInterrupt
        return Draw(*drawn[:2], self.weights and np.full(n, self.weights))


def test_a_packed_row_has_the_weight_of_its_first_position_so_whole_ones_refuse_weights():
    assert distinct(next(store_of(2).packed(3, 5, sampler=Faulty(weights=2))).weights) == [2]
    with pytest.raises(rltask.Error, match="gave weights.*whole=False"):
        next(store_of(2).packed(3, 5, whole=True, sampler=Faulty(weights=2)))


@pytest.mark.parametrize("turn", [0, 1])
def test_a_sampler_that_is_interrupted_leaves_the_generator_as_it_was(turn):
    stream = store_of(3, 1, 4).packed(4, 6, sampler=Faulty(turn))
    with pytest.raises(KeyboardInterrupt):
        next(stream)
    assert_same(next(stream), next(store_of(3, 1, 4).packed(4, 6, sampler=Faulty())))


@pytest.mark.parametrize("partner", ["trajectory", "weighted", "passes", "prioritized", "keys"])
@pytest.mark.parametrize("option", ["stride", "fair", "final", "whole"])
def test_a_draw_whose_gather_is_interrupted_changes_nothing(option, partner, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    (view, options), runs = OPTIONS[option], []
    for fails in (False, True) * ((option, partner) not in REFUSED):
        store = store_of(5, 1, 3, 4, 2)
        sampler = PARTNERS[partner].get("sampler") or Keys(everything(store).keys)
        stream, given = getattr(store, view)(2, 6, sampler=sampler, **options), []
        for _ in range(4):
            with monkeypatch.context() as patch:
                patch.setattr(plan.Plan, "gather", interrupt)
                with pytest.raises(KeyboardInterrupt):
                    next(stream) if fails else interrupt()
            given.append(next(stream))
        runs.append(given)
    assert_same(runs[:1], runs[1:])


@pytest.mark.parametrize("sampler", [Uniform(), Passes()], ids=repr)
def test_a_packed_stream_says_why_it_has_nothing_and_goes_on(sampler):
    store = ReplayStore()
    stream = store.packed(1, 2, whole=True, sampler=sampler)
    with pytest.raises(rltask.NotEnoughData, match="empty"):
        next(stream)
    writer = write(store, [1, 2, 3])
    with pytest.raises(rltask.NotEnoughData, match="its episode to have ended"):
        next(stream)
    writer.close()
    assert next(stream).observations.tolist() == [[1, 2]]


@pytest.mark.parametrize("whole", [False, True])
def test_a_packed_pass_leaves_out_what_a_load_has_replaced(gather, whole, tmp_path):
    task_of([episode(1, 2), episode(2, 1), episode(3, 1)]).save_to_file(tmp_path / "t.pkl")
    task = task_of([episode(7, 2), episode(8, 3), episode(9, 3)])
    stream = task.store.packed(1, 3, whole=whole, sampler=Passes(shuffle=False))
    next(stream)
    task.init_from_file(tmp_path / "t.pkl")
    assert list(stream) == []


@pytest.mark.parametrize("sampler", [Uniform(), Passes()], ids=repr)
@pytest.mark.parametrize("whole", [False, True])
def test_a_trajectory_of_no_steps_is_packed_only_as_a_final_state(gather, whole, sampler):
    store = store_of(2)
    store.add(episode(1, 0), 0)
    for final, expected in (False, [0, 1]), (True, [0, 1, 2, 100]):
        batch = next(store.packed(9, 4, whole=whole, include_final_state=final, sampler=sampler))
        assert distinct(batch.observations[batch.segments > 0]) == expected
        assert distinct(batch.observations[batch.mask > 0]) == [0, 1]
