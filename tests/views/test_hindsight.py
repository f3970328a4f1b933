"""Relabelled batches against a naive loop. Goals spell out (episode, t), so a wrong one shows."""

import collections
import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import rltask
from rltask import Hindsight, Ragged, ReplayStore, Stack, Trajectory
from rltask.errors import InvalidArgument, InvalidData
from rltask.samplers import Keys, Passes, Prioritized, Uniform, Weighted
from tests.helpers import assert_same, each_gather, everything

GAMMA, WISH = 0.5, -1.0


def seen(episode, t):
    place = np.float32([episode, t])
    return {"at": place, "achieved_goal": place + 0.5, "desired_goal": np.float32([WISH, t])}


def reward(achieved, desired, extras):
    return (achieved - desired) @ [100, 1] + (0 if extras is None else extras["t"] / 4)


def is_reached(achieved, desired, extras):
    return (achieved == desired).all(axis=-1)


def discount_of(t):
    return (1, -1, 0.5)[t % 3]


def walks(*lengths, observe=seen, **options):
    store = ReplayStore(gamma=GAMMA, seed=0, **options)
    for episode, length in enumerate(lengths):
        with store.writer() as writer:
            writer.reset(observe(episode, 0))
            for t in range(length):
                writer.step(t, 7, observe(episode, t + 1), terminated=t + 1 == length)
    return store


def written(script, cap, has_discounts):
    """Two writers take turns by the script. Returns the store, and them, since they are open."""
    store = ReplayStore(gamma=GAMMA, seed=0, max_replay_steps=cap)
    writers, now, epoch = [store.writer(), store.writer()], [[0, 0], [1, 0]], 0
    for writer, place in zip(writers, now, strict=True):
        writer.reset(seen(*place))
    for i, event in script:
        (episode, t), epoch = now[i], epoch + (event == "cut")
        flags = {event: True} if event in ("terminated", "truncated") else {}
        discount = discount_of(t) if has_discounts else None
        step = {"extras": {"t": t}, "epoch": epoch, "discount": discount, **flags}
        writers[i].step(t, 7, seen(episode, t + 1), **step)
        now[i] = [episode + 2, 0] if flags else [episode, t + 1]
        if flags:
            writers[i].reset(seen(*now[i]))
    return store, writers


def stacked(value_at, t, stack):
    if stack is None:
        return value_at(t)
    frames = [
        value_at(max(u, 0)) * (u >= 0 or stack.fill == "first")
        for u in range(t - stack.k + 1, t + 1)
    ]
    return np.stack(frames, axis=stack.axis)


def naive(episode, t, piece, goal, goals, n_step, stack, has_discounts):
    """Returns a row as if the episode had had that goal all along. None is its own."""
    end = piece.first_step + len(piece) - 1

    def judge(function, u):
        return function(seen(episode, u + 1)["achieved_goal"], goal, {"t": u})

    def reward_at(u):
        return np.float32(7 if goal is None else judge(reward, u))

    def observed(u):
        new = {} if goal is None else {"desired_goal": goal}
        return {
            key: stacked(lambda v, key=key: (seen(episode, v) | new)[key], u, stack)
            for key in seen(0, 0)
        }

    total, factor, u, is_over = 0, 1, t, False
    while u < min(t + n_step, end) and not is_over:
        total += factor * reward_at(u)
        factor *= GAMMA * (discount_of(u) if has_discounts else 1)
        is_own = goal is None or goals.terminated is None
        is_over = piece.terminated and u + 1 == end if is_own else judge(is_reached, u)
        u += 1
    has_next = u < end and not is_over
    row = {"observations": observed(t), "next_observations": observed(u), "rewards": total}
    row |= {"steps": u - t, "terminated": is_over, "discounts": 0 if is_over else factor}
    row |= {"actions": t, "next_mask": has_next, "next_actions": u * has_next}
    if stack and "rewards" in stack.fields:
        row["stacked_rewards"] = stacked(reward_at, t, stack)
    return row


def listed(member, at):
    if isinstance(member, dict):
        return {key: listed(part, at) for key, part in member.items()}
    return np.asarray(member)[at].tolist()


EVENTS = st.sampled_from(["step"] * 7 + ["terminated", "truncated", "cut"])
FIELDS = st.sampled_from([("observations",), ("observations", "rewards", "extras")])


@settings(max_examples=70, phases=[Phase.generate])  # Shrinking takes over a minute.
@given(
    script=st.lists(st.tuples(st.integers(0, 1), EVENTS), min_size=12, max_size=40),
    cap=st.sampled_from([None, 11]),
    has_discounts=st.booleans(),
    strategy=st.sampled_from(["future", "final", "episode"]),
    terminated=st.sampled_from([None, is_reached]),
    n_step=st.sampled_from([1, 3, 1000]),
    stack=st.none()
    | st.builds(
        Stack,
        st.integers(2, 3),
        fill=st.sampled_from(["first", "zeros"]),
        axis=st.sampled_from([0, -1]),
        fields=FIELDS,
    ),
    sampler=st.sampled_from([Uniform(), Prioritized(), Passes(), Weighted(lambda i: i.steps)]),
    shape=st.sampled_from([(10,), (2, 5), ()]),
)
def test_a_relabelled_batch_is_a_naive_loops(
    script, cap, has_discounts, strategy, terminated, n_step, stack, sampler, shape
):
    store, _open = written([*script, (0, "truncated")], cap, has_discounts)
    goals = Hindsight(reward, strategy=strategy, terminated=terminated)
    options = {"n_step": n_step, "next_step": True, "stack": stack, "sampler": sampler, "seed": 1}
    try:
        plain = next(store.transitions(shape, **options))
    except rltask.NotEnoughData:
        return
    store.update_priorities(plain.keys, 1 + plain.step_numbers)
    plain = next(store.transitions(shape, **options))
    batch = next(store.transitions(shape, goals=goals, **options))
    assert_same(*((b.keys, b.weights, b.mask, b.extras) for b in (batch, plain)))
    places, relabelled = store.read(batch.keys, stack=Stack(1, fields=())).observations["at"], 0
    held = list(store.trajectories())
    for at in np.ndindex(shape):
        if not batch.mask[at]:
            assert not batch.observations["desired_goal"][at].any()
            assert batch.rewards[at] == 0
            continue
        episode, t = map(int, places[at])
        [piece] = [
            p
            for p in held
            if p[0].observation["at"][0] == episode and 0 <= t - p.first_step < len(p) - 1
        ]
        goal, end = batch.observations["desired_goal"][at], piece.first_step + len(piece) - 1
        goal = goal.take(-1, stack.axis) if stack else goal
        if goal[0] != WISH:
            first = {"future": t + 1, "final": end, "episode": piece.first_step + 1}[strategy]
            assert goal[0] == episode + 0.5
            assert first <= goal[1] - 0.5 <= end
            relabelled += 1
        options = goals, n_step, stack, has_discounts
        row = naive(episode, t, piece, None if goal[0] == WISH else goal, *options)
        assert batch.rewards[at] == pytest.approx(row.pop("rewards"))
        for name, expected in row.items():
            assert listed(getattr(batch, name), at) == listed(expected, ()), name
    assert relabelled == 8 or not (shape and batch.mask.all())


@pytest.mark.parametrize(("strategy", "times"), [("future", [3, 4]), ("episode", [1, 2, 3, 4])])
def test_every_row_and_every_goal_is_as_likely_as_another(strategy, times):
    store = walks(4)
    keys = next(store.transitions(4, sampler=Passes(shuffle=False))).keys[[2] * 3000]
    goals = Hindsight(reward, share=0.3, strategy=strategy)
    stream = store.transitions(4, sampler=Keys(keys), goals=goals)
    wishes = np.array([batch.observations["desired_goal"] for batch in stream])
    is_new = wishes[..., 0] != WISH
    np.testing.assert_allclose(is_new.mean(axis=0), 0.3, atol=0.05)
    found, counts = np.unique(wishes[is_new][:, 1] - 0.5, return_counts=True)
    assert found.tolist() == times
    np.testing.assert_allclose(counts / counts.sum(), 1 / len(times), atol=0.04)


def test_both_kernels_give_the_same_batch_and_a_share_of_0_changes_none():
    goals = pickle.loads(pickle.dumps(Hindsight(reward, terminated=is_reached)))
    assert_same(*each_gather(lambda _: next(walks(5, 3).transitions(9, n_step=2, goals=goals))))
    none = Hindsight(lambda *_: 1 / 0, share=0)
    assert_same(next(walks(5).transitions(9, goals=none)), next(walks(5).transitions(9)))


def test_a_mapped_store_gives_the_same_batch_and_annotations_are_extras(tmp_path):
    (store := walks(5, 3)).annotate(everything(store).keys, t=np.full(8, 2))
    store.save(tmp_path / "store.pkl")
    stores = store, ReplayStore.load(tmp_path / "store.pkl", mmap=True)
    ours, theirs = (next(s.transitions(5, goals=Hindsight(reward, share=1))) for s in stores)
    assert_same(ours, theirs)
    assert (ours.rewards % 1 == 0.5).all()


def test_a_compressed_store_gives_the_same_batch():
    def observe(episode, t):
        return {name: np.tile(x, 1000) for name, x in seen(episode, t).items()}

    goals = Hindsight(lambda a, d, _: (a - d)[:, 1], terminated=is_reached)
    stores = [walks(90, 70, observe=observe, compression=kind) for kind in (None, "zstd")]
    assert sum(stores[1].memory_usage().values()) < stores[0].nbytes / 2
    assert_same(*(next(s.transitions(9, n_step=3, stack=2, goals=goals)) for s in stores))


def test_fields_leave_out_what_the_reward_still_sees():
    goals, fields = Hindsight(reward, share=1), ["rewards", "next_observations/desired_goal"]
    whole, part = (next(walks(5, 3).transitions(9, goals=goals, fields=f)) for f in (None, fields))
    assert (part.observations, [*part.next_observations]) == (None, ["desired_goal"])
    assert_same(*((b.rewards, b.next_observations["desired_goal"]) for b in (whole, part)))
    assert next(walks(5).transitions(9, goals=goals, fields=["actions"])).rewards is None


def test_goals_may_be_nests_with_text_beside_lists_and_keys_with_slashes():
    Seen = collections.namedtuple("Seen", "got want ids")

    def observe(episode, t):
        got, want = {"room": f"{episode}.{t}", "xy": (t, 2 * t)}, {"room": "?", "xy": (0, 0)}
        return {"a/b": Seen(got, want, Ragged([t] * t))}

    def is_there(achieved, desired, _):
        return achieved["room"] == desired["room"]

    goals = Hindsight(is_there, share=1, strategy="final", achieved="a/b/got", desired="a/b/want")
    options = {"goals": goals, "sampler": Passes(shuffle=False), "stack": Stack(2, fill="zeros")}
    [batch] = walks(2, 1, observe=observe).transitions(3, n_step=2, **options)
    want = batch.observations["a/b"].want
    assert want["room"].tolist() == [["", "0.2"], ["0.2", "0.2"], ["", "1.1"]]
    assert (want["xy"][1].tolist(), batch.rewards.tolist()) == (
        [[0, 4], [4, 4], [0, 2]],
        [0.5, 1, 1],
    )


def test_a_goal_may_round_to_the_desired_dtype_and_change_in_no_other_way():
    def observe(_, t):
        return {"achieved_goal": t + 0.1, "desired_goal": 0}

    goals = Hindsight(lambda a, d, _: a == d, share=1)
    store = walks(1, observe=observe, dtypes={"observations/desired_goal": ml_dtypes.bfloat16})
    batch = next(store.transitions(1, goals=goals))
    assert_same(batch.observations["desired_goal"], np.array([1.1], ml_dtypes.bfloat16))
    assert batch.rewards == 1
    with pytest.raises(InvalidData, match="desired_goal is int64, which does not hold the float64"):
        next(walks(1, observe=observe).transitions(1, goals=goals))


def stop(*_):
    raise StopIteration


@pytest.mark.parametrize("sampler", [Uniform(), Prioritized(), Passes(2)])
@pytest.mark.parametrize(
    ("role", "bad", "message"),
    [
        ("reward", lambda *_: 1 / 0, "raised ZeroDivisionError"),
        ("reward", stop, "raised StopIteration"),
        ("reward", lambda a, d, _: a.__isub__(d), "raised ValueError.*read-only"),
        ("reward", lambda a, *_: a, r"shape \[\d+, 2\] for \d+ steps"),
        ("reward", lambda a, *_: [None] * len(a), "one number for each row"),
        ("reward", lambda a, *_: np.full(len(a), np.nan), "nan for row 0"),
        ("reward", lambda a, *_: np.full(len(a), 1e39), "finite in float32"),
        ("terminated", lambda *_: False, r"shape \[\] for"),
        ("terminated", lambda a, *_: a[:, 0], "True or False"),
    ],
)
def test_a_bad_function_is_named_and_no_batch_is_skipped(role, bad, message, sampler):
    functions, is_bad = {"reward": reward, "terminated": is_reached}, [False]

    def moody(*steps):
        return (bad if is_bad[0] else functions[role])(*steps)

    ours, theirs = (
        walks(5, 3).transitions(5, n_step=2, sampler=sampler, goals=Hindsight(**own))
        for own in (functions | {role: moody}, functions)
    )
    for _ in range(3):
        is_bad[0] = True
        with pytest.raises(InvalidData, match=f"Hindsight's {role} function .*moody .*{message}"):
            next(ours)
        is_bad[0] = False
        assert_same(next(ours), next(theirs))


@pytest.mark.parametrize(
    ("observations", "message"),
    [
        ([0, 1], "^achieved='achieved_goal', but the store has no"),
        ({"achieved_goal": [0, 1], "desired_goals": [0, 1]}, "Did you mean.*desired_goals"),
        ({"achieved_goal": [0, 1], "desired_goal": [[0], [1]]}, "must be alike"),
        ({"achieved_goal": [0, 1], "desired_goal": ["a", "b"]}, "must be alike"),
        ({"achieved_goal": [Ragged([1])] * 2, "desired_goal": [0, 1]}, "Ragged"),
        ({"achieved_goal": [0, 1], "achieved_goal_present": [False, True]}, "some steps lack"),
    ],
)
def test_goals_that_do_not_fit_the_store_are_refused_as_soon_as_it_has_steps(observations, message):
    early = (store := ReplayStore()).transitions(2, goals=Hindsight(reward))
    with pytest.raises(rltask.NotEnoughData):
        next(early)
    store.add(Trajectory.from_arrays(observations, [0], [0]))
    for call in (early.__next__, lambda: store.transitions(2, goals=Hindsight(reward))):
        with pytest.raises(InvalidArgument, match=message):
            call()


@pytest.mark.parametrize(
    "bad", [{"reward": 1}, {"share": 4}, {"strategy": "last"}, {"terminated": 1}, {"desired": 0}]
)
def test_bad_arguments_are_refused_by_name(bad):
    with pytest.raises(InvalidArgument, match=f"^{next(iter(bad))}="):
        Hindsight(**{"reward": reward} | bad)
    with pytest.raises(InvalidArgument, match="^goals=.*Hindsight"):
        ReplayStore().transitions(1, goals=reward)


@pytest.mark.parametrize("path", ["desired_goal", "observations/desired_goal"])
def test_one_path_cannot_be_both_goals(path):
    with pytest.raises(InvalidArgument, match="desired has that path too"):
        Hindsight(np.equal, achieved=path)
