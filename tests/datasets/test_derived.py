"""select, split, relabel and statistics."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rltask
from rltask import Ragged, ReplayStore, Stack, Trajectory
from rltask.datasets import (
    from_minari,
    from_steps,
    moments,
    relabel,
    select,
    split,
    statistics,
    to_minari,
)
from rltask.samplers import Passes, Prioritized
from tests.helpers import assert_same


def played(seed, cap=None, stack=None):
    """Three environments over several epochs. An observation spells (episode, t)."""
    random = np.random.default_rng(seed)
    store = ReplayStore(gamma=0.5, max_replay_steps=cap, stack=stack, seed=seed)
    writer, seen, episode = store.writer(3, name="w"), np.array([[0, 0], [1, 0], [2, 0]]), 3
    writer.reset(seen)
    for t in range(24):
        ends, starts = random.random((2, 3)) < 0.12, np.c_[episode + np.arange(3), [0] * 3]
        seen, episode = seen + np.array([0, 1]), episode + 3
        writer.step(
            seen[:, 1],
            random.integers(4, size=3),
            seen,
            terminated=ends[0],
            truncated=ends[1],
            reset_observation=starts,
            discount=random.choice([1, -0.5], 3),
            epoch=t // 5,
        )
        seen = np.where(ends.any(0)[:, None], starts, seen)
    keys = steps(store).keys
    store.annotate(keys, label=keys[:, 0] * 2)
    store.update_priorities(keys, keys[:, 0] % 3 == 0)
    store.metadata["notes"] = [1]
    return store, writer


def steps(store):
    everything = store.transitions(store.n_steps, n_step=2, sampler=Passes(shuffle=False))
    keys = next(everything).keys
    return store.read(keys[keys.any(axis=1)])


def number(trajectory):
    return trajectory.last_observation[0]


def pieces(store):
    held = [(e, t) for e in store.epochs for t in store.trajectories([e]) if len(t) > 1]
    return [(e, t.episode_id, t.first_step, t.terminated, t.to_np(), t.extras) for e, t in held]


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.sampled_from([None, 40]), st.sampled_from([None, 3]))
def test_the_chosen_episodes_keep_all_that_they_had(tmp_path_factory, seed, cap, stack):
    (store, _writer), shown = played(seed, cap, stack), []
    new = select(store, lambda t: shown.append(t) or number(t) % 2 == 0)
    assert len({number(t) for t in shown}) == len(shown)
    assert sum(len(t) - 1 for t in shown) == store.n_steps
    for t in shown:
        assert t.to_np().observations[:, 1].tolist() == [t.first_step + i for i in range(len(t))]
    expected = [piece for piece in pieces(store) if piece[4].observations[0, 0] % 2 == 0]
    new.save(path := tmp_path_factory.mktemp("new") / "s.pkl")
    for each in (new, ReplayStore.load(path), pickle.loads(pickle.dumps(new))):
        assert_same(pieces(each), expected)
        own = steps(each)
        assert_same(own._replace(truncated=0), store.read(own.keys)._replace(truncated=0))
        assert (next(each.transitions(64, sampler=Prioritized())).keys[:, 0] % 3 == 0).all()
        assert (each.stack, each.max_replay_steps, each.metadata) == (
            store.stack,
            cap,
            {"notes": [1]},
        )


def test_an_annotation_that_comes_meanwhile_is_not_in_the_new_store():
    store, _writer = played(0)
    keys = steps(store).keys

    def keep(_):
        store.annotate(keys, label=keys[:, 0] * 3)
        return True

    chosen = steps(select(store, keep))
    assert (chosen.extras["label"] == chosen.keys[:, 0] * 2).all()


def test_an_annotation_that_comes_meanwhile_is_not_in_the_statistics(monkeypatch):
    store, _writer = played(0)
    before, merge = statistics(store, "extras/label"), moments._of_rows

    def interrupted(*arguments):
        keys = steps(store).keys
        store.annotate(keys, label=keys[:, 0] * 3)
        return merge(*arguments)

    monkeypatch.setattr(moments, "_of_rows", interrupted)
    assert statistics(store, "extras/label") == before


def test_the_two_stores_then_go_their_own_ways():
    store, writer = played(0)
    new, before = select(store, lambda _: True), pieces(store)
    new.annotate(steps(new).keys, label=np.zeros(new.n_steps, np.uint32))
    new.metadata["notes"].append(2)
    new.add(Trajectory.from_arrays([[99, 0], [99, 1]], [1], [1]))
    assert_same(pieces(store), before)
    before = pieces(new)
    writer.step([0] * 3, [0] * 3, np.zeros((3, 2), int))
    assert_same(pieces(new), before)
    assert (store.metadata, number(new.trajectories()[-1])) == ({"notes": [1]}, 99)


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_compression_and_a_directory_are_kept(compression, tmp_path):
    t = np.arange(600)
    frames = np.broadcast_to(t.astype(np.uint8)[:, None], (600, 4096))
    settings = {"compression": compression, "directory": None if compression else tmp_path}
    names = {"episodes": "e", "observations": "o", "actions": "a"}
    store = from_steps({"e": t // 50, "o": frames, "a": t}, **names, **settings)
    new = relabel(split(store, 0.5, seed=0)[1], rewards=lambda t: t.to_np().actions, gamma=0)
    assert (new.compression, new.directory, new.n_steps) == (compression, store.directory, 6 * 49)
    own = steps(new)
    assert_same((own.observations, own.returns), (frames[own.actions], np.float32(own.actions)))
    assert_describes(statistics(new), own.observations)


def test_a_store_of_nothing_keeps_its_settings():
    store = ReplayStore(gamma=0.5, dtypes={"actions": "int8"})
    assert relabel(store, gamma=0.25).gamma == 0.25
    store.add(Trajectory.from_arrays([0, 1], [1], [1]))
    empty = select(store, lambda _: False)
    assert (empty.n_steps, empty.epochs, empty.dtypes) == (0, [], store.dtypes)
    empty.add(store.trajectories())
    assert steps(empty).actions.dtype == np.int8


@pytest.mark.parametrize("share", [0, 0.001, 0.3, 1])
def test_a_split_parts_episodes_even_those_with_a_missing_piece(share):
    store, _ = played(1)
    store.remove_epoch(2)

    def episodes(store):
        return {number(t) for t in store.trajectories() if len(t) > 1}

    rest, drawn = map(episodes, halves := split(store, share, seed=0))
    assert (rest & drawn, rest | drawn) == (set(), episodes(store))
    assert len(drawn) == max(round(share * len(rest | drawn)), share > 0)
    assert sum(half.n_steps for half in halves) == store.n_steps
    assert episodes(split(store, share, seed=0)[1]) == drawn


@pytest.mark.parametrize("is_added", [False, True])
def test_new_rewards_and_gamma_give_new_returns(is_added):
    store, _ = played(2, stack=Stack(3, "zeros", fields=("rewards",)))
    if is_added:  # Each piece then has its own copy of the steps that its stack reads.
        old, store = store, ReplayStore(stack=store.stack)
        store.add(old.trajectories())
    before = pieces(store)
    new = relabel(store, rewards=lambda t: t.to_np().observations[1:, 1] + 0.5, gamma=0.25)
    for t in (t for t in new.trajectories() if len(t) > 1):
        own = t.to_np()
        assert_same(own.returns, rltask.returns.discounted_returns(own.rewards, 0.25, t.discounts))
    taken = steps(new).actions[:, None] - np.arange(2, -1, -1)
    assert (steps(new).rewards == (taken + 0.5) * (taken > 0)).all()
    assert_same(pieces(store), before)
    assert_same(steps(relabel(store, gamma=0)).returns, steps(store).rewards[:, -1])


def test_a_minari_data_set_is_written_with_its_new_rewards(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    store = ReplayStore()
    store.add(Trajectory.from_arrays([0, 1], [1], [1]))
    read = from_minari(to_minari(store, "old-v0"))
    read.metadata["minari"]["episodes"][1]["rewards"] = np.array([0.1])
    assert to_minari(relabel(read, rewards=lambda _: [7]), "new-v0")[0].rewards.tolist() == [7]


def test_minari_keeps_an_extra_of_text_and_refuses_one_of_bytes(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    store = ReplayStore()
    store.add(Trajectory.from_arrays([0, 1], [1], [1], extras={"raw": [b"a"]}))
    with pytest.raises(rltask.Error, match="Decode bytes"):
        to_minari(store, "raw-v0")
    assert not list(tmp_path.iterdir())
    store = ReplayStore()
    store.add(Trajectory.from_arrays([0, 1], [1], [1], extras={"say": ["é"]}))
    assert from_minari(to_minari(store, "say-v0")).trajectories()[0].extras["say"].tolist() == ["é"]


def broken(trajectory):
    return trajectory.extras["missing"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: select(s, broken), "keep=broken failed on episode 1.*KeyError"),
        (lambda s: select(s, lambda t: None), "its result is None"),
        (lambda s: select(s, lambda t: t.to_np().observations > 0), "one True or False"),
        (lambda s: select(s, [True]), "must be a function"),
        (lambda s: select("s.pkl", bool), "ReplayStore.load"),
        (lambda s: split(s, 10), r"share=10.*\[0, 1\]"),
        (lambda s: split(select(s, lambda t: t.episode_id == 1), 0.5), "needs 2 episodes"),
        (lambda s: relabel(s, rewards=broken), "rewards=broken failed"),
        (lambda s: relabel(s, rewards=lambda t: np.zeros(len(t))), "none for the final"),
        (lambda s: relabel(s, rewards=lambda t: 1.0), r"has shape \(\)"),
        (lambda s: relabel(s, rewards=lambda t: t.to_np().rewards * np.nan), "lambda.*NaN"),
        (lambda s: relabel(s, rewards=lambda t: np.full(len(t) - 1, 3e38)), "returns.*finite"),
        (lambda s: statistics(s, "observation"), "Did you mean 'observations'"),
        (lambda s: statistics(s, "extras/lable"), "Did you mean 'extras/label'"),
        (lambda s: statistics(s, "dist_inputs"), "no step with dist_inputs"),
        (lambda s: statistics(ReplayStore()), "no step"),
    ],
)
def test_what_cannot_be_done_is_named(call, message):
    with pytest.raises(rltask.Error, match=message):
        call(played(0)[0])


def assert_describes(found, values, pick=lambda member: member):
    values = np.asarray(values, np.longdouble)
    for name in ("mean", "std", "min", "max"):
        own = pick(getattr(found, name))
        assert (own.dtype, own.shape) == (np.float64, values.shape[1:])
        np.testing.assert_allclose(own, getattr(values, name)(0).astype(float), 1e-12, 1e-14)


@pytest.mark.parametrize("path", ["observations", "actions", "rewards", "returns"])
def test_statistics_are_those_of_the_held_steps(path):
    store, _writer = played(3, cap=50)
    assert_describes(found := statistics(store, path), getattr(steps(store), path))
    assert found.count == 50


def test_statistics_of_a_mapped_store_lose_no_digits_to_an_offset(tmp_path):
    random = np.random.default_rng(0)
    seen = np.c_[1e9 + random.normal(size=50_001), np.full(50_001, 0.1)]
    pixels = random.integers(256, size=(50_000, 8, 8), dtype=np.uint8)
    store = ReplayStore()
    store.add(Trajectory.from_arrays(seen, pixels, np.zeros(50_000)))
    store.save(tmp_path / "s.pkl")
    mapped = ReplayStore.load(tmp_path / "s.pkl", mmap=True)
    assert_describes(found := statistics(mapped), seen[:-1])
    assert (found.mean[1], found.std[1]) == (0.1, 0)
    assert_describes(statistics(mapped, "actions"), pixels)
    assert_same(pieces(select(mapped, bool)), pieces(store))


def test_statistics_of_a_nest_leave_out_text_and_what_a_step_lacks():
    def seen(t):
        parts = {"a/b": (t, "x"), "jpeg": b"", "ids": Ragged([t])}
        return parts | {"reply": {"n": t} if t % 2 else None}

    store = ReplayStore()
    writer = store.writer()
    writer.reset(seen(0))
    for t in range(1, 7):
        writer.step(0, 0, seen(t), extras={"e": t} if t > 4 else None)
    store.annotate([[1, 0]], label=[6])
    found = statistics(store)
    assert found.mean == {"a/b": (2.5, None), "reply": {"n": 3}, "reply_present": 0.5}
    assert_describes(part := statistics(store, "observations/reply"), [1, 3, 5], lambda m: m["n"])
    assert (found.count, part.count, statistics(store, "observations/a/b/0").max) == (6, 3, 5)
    assert statistics(store, "extras").mean == {"e": 5.5, "label": 1}
    with pytest.raises(rltask.Error, match="only text"):
        statistics(store, "observations/jpeg")
