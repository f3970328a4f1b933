import itertools

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rltask
from rltask.datasets import from_d4rl


def table(seen, terminals=None, **more):
    n = len(seen)
    data = {"observations": seen, "actions": np.arange(n), "rewards": np.ones(n)}
    return data | {"terminals": np.zeros(n) if terminals is None else terminals} | more


def told(data, **options):
    """Spells each episode as its observations and then T, if it is terminated, or X."""
    held = from_d4rl(data, **options).trajectories()
    return [">".join(f"{x:g}" for x in t.to_np().observations) + "XT"[t.terminated] for t in held]


def lengths(data, **options):
    return [len(t) - 1 for t in from_d4rl(data, **options).trajectories()]


def test_episode_terminals_end_episodes():
    data = table([0, 1, 10, 11], [0, 0, 0, 1], episode_terminals=[0, 1, 0, 1], discrete_action=True)
    assert told(data) == ["0>1X", "10>11>11T"]


def test_episode_terminals_alone_say_where():
    data = table([0, 1, 2, 10, 11, 12], [0, 1, 1] * 2, episode_terminals=[0, 0, 1] * 2)
    assert told(data) == ["0>1>2>2T", "10>11>12>12T"]


@pytest.mark.parametrize("more", [{}, {"dones": np.zeros(5000)}])
def test_a_long_run_with_no_end_needs_a_time_limit(more):
    data = table(np.arange(5000), **more)
    with pytest.raises(rltask.Error, match="5,000 steps from row 0.*timeouts.*max_episode_steps"):
        from_d4rl(data)
    assert lengths(data, max_episode_steps=1000) == [999] * 5
    assert lengths(data | {"timeouts": np.zeros(5000)}) == [4999]
    assert lengths(data | {"next_observations": np.arange(5000) + 1}) == [5000]
    assert lengths(table(np.arange(5000), np.arange(5000) % 1000 == 999)) == [1000] * 5


FLOATS = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16]


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(FLOATS, 2)))
def test_rounding_is_no_jump(first, second):
    values = np.random.default_rng(0).normal(size=(20001, 2)) * [1, 1e-6]
    seen, after = values[:-1].astype(first), values[1:].astype(second)
    after[7, 0] *= 1.05
    assert lengths(table(seen, next_observations=after)) == [8, 19992]
    if ml_dtypes.bfloat16 not in (first, second):  # Nor is it once both have been widened.
        assert lengths(table(seen.astype(float), next_observations=after.astype(float))) == [
            8,
            19992,
        ]


def test_shuffled_steps_keep_their_own_next_observations():
    seen = np.float32([3, 0, 2, 1000])
    assert told(table(seen, next_observations=seen + 1)) == ["3>4X", "0>1X", "2>3X", "1000>1001X"]


@pytest.mark.parametrize(
    "name", ["next_obs", "Next_Observation", "observations_next", "next_states"]
)
def test_next_observations_are_known_by_other_names(name):
    assert told(table([0, 1, 10], **{name: [1, 2, 11]})) == ["0>1>2X", "10>11X"]


def test_both_flags_are_a_terminal_except_by_gyms_time_limit():
    data = table([0, 1, 10, 11], [0, 1, 0, 1])
    assert told(data | {"timeouts": [0, 1, 0, 0]}) == ["0>1>1T", "10>11>11T"]
    infos = [{}, {"TimeLimit.truncated": True}, {"lives": 1}, {"episode": {"r": 2.0}}]
    assert told(data | {"infos": infos}) == ["0>1X", "10>11>11T"]


def test_gymnasiums_names_serve_alone():
    data = table([0, 1, 10, 11], truncations=[[0.0], [1.0], [0.0], [0.0]])
    del data["terminals"]
    assert told(data | {"terminations": [0, 0, 0, 1]}) == ["0>1X", "10>11>11T"]
    with pytest.raises(rltask.Error, match=r"lacks \['terminals'\].*timeouts on any other"):
        from_d4rl(data | {"dones": [0, 1, 0, 1]})


# Each marks the end of an episode of rows 0 to 2, and of one of rows 3 and 4.
TIMEOUTS = "truncations truncated Timeouts time_outs infos/TimeLimit.truncated is_truncated"
ENDS = "dones DONE next.done dones_float is_last isLast episode_ends Episode_Terminals _episode"
USED = dict.fromkeys(TIMEOUTS.split(), (0, 0, 1, 0, 0))
USED |= dict.fromkeys(ENDS.split(), (False, False, True, False, True))
USED |= dict.fromkeys(["is_first", "episode_starts", "infos/is_init"], (1, 0, 0, 1, 0))
USED |= dict.fromkeys(["episode_index", "traj_id", "infos/episode"], np.c_[[7, 7, 7, 2, 2]])
USED |= {"episode_id": list("aaabb"), "meta/episode_ends": [3, 5], "episode_end_idxs": [2, 4]}
USED |= {"episode_start_indices": [0, 3], "metadata/traj_lengths": [3, 2]}
USED |= {"infos": np.rec.fromarrays([np.ones(5), np.arange(5) == 2], names="lives,truncated")}
USED |= {"mdp_id": [4, 4, 4, 5, 5], "eoe": [0, 0, 1, 0, 1], "lengths": [3, 2]}
USED |= {"time_limit": [0, 0, 1, 0, 0]}
REFUSED = dict.fromkeys(
    ["terminations", "is_terminal", "resets", "last", "last_step"], (0, 0, 1, 0, 1)
)
REFUSED |= dict.fromkeys(["masks", "discounts", "not_dones", "valids"], (1, 1, 0, 1, 0))
REFUSED |= dict.fromkeys(
    ["timesteps", "frame_index", "step_type", "step_count", "sequence_number"], (0, 1, 2, 0, 1)
)
REFUSED |= {"env_id": [0, 0, 0, 1, 1], "num_episodes": 2, "episode_length": 3, "ends": [3, 5]}
REFUSED |= {"dones": [0, 0, 1, 0], "truncated": [0, 0, 0, 1, 0, 0], "is_last": np.ones((5, 2))}
REFUSED |= {"episode_ids": [7, 2], "episode_lengths": [3, 1], "done": ["False"] * 5}
REFUSED |= {"episode_index": [0, 1, 0, 1, 0], "is_first": [1, 0, 0, 0, 0, 1]}


@pytest.mark.parametrize("infos", [True, False])
def test_an_entry_that_marks_episodes_is_used_or_refused(infos, tmp_path):
    data, path = table([0, 1, 2, 10, 11], [0, 0, 0, 0, 1]), tmp_path / "a.npz"
    for name, value in USED.items():
        np.savez(path, **data, **{name: value})
        assert told(path, infos=infos) == ["0>1>2X", "10>11>11T"], name
    for name, value in REFUSED.items():
        np.savez(path, **data, **{name: value})
        with pytest.raises(rltask.Error, match=f"'{name}'"):
            from_d4rl(path, infos=infos)


def test_an_entry_that_agrees_or_is_something_else_stays_an_extra():
    more = {"resets": [1, 0, 0, 1, 0], "t": [0, 1, 2, 0, 1], "masks": [1, 1, 1, 1, 0]}
    more |= {"last_action": [0, 1, 0, 1, 0], "start": [4, 4, 4, 3, 3], "mask": np.eye(5)}
    data = table([0, 1, 2, 10, 11], [0, 0, 0, 0, 1], timeouts=[0, 0, 1, 0, 0], **more)
    held = from_d4rl(data | {"num_episodes": 2, "episode_length": 3}).trajectories()
    assert [sorted(t.extras) for t in held] == [sorted(more)] * 2


@pytest.mark.parametrize(
    ("terminals", "more", "message"),
    [
        ([0, 1, 0, 0], {"dones": [0, 0, 1, 0]}, "ends no episode at row 1"),
        ([0, 0, 1, 1], {"episode_index": [0] * 4}, "ends no episode at row 2"),
        ([0] * 4, {"episode_id": range(4)}, "4 of the 4 rows are episodes of one step"),
        (
            [0] * 4,
            {"timeouts": [0] * 4, "next_obs": [1, 2, 3, 4], "infos/task/done": [0, 1, 0, 0]},
            "go on",
        ),
        ([0, 1, 0, 1], {"masks": [1] * 4}, "row 1 is no terminal"),
        ([0, 1, 0, 1], {"terminated": [0, 0, 0, 1]}, "differs from terminals at row 1"),
        ([0] * 4, {"timeouts": [0, 1, 0, 0], "episode_terminals": [0, 0, 0, 1]}, "at row 1"),
    ],
)
def test_entries_that_disagree_are_refused(terminals, more, message):
    with pytest.raises(rltask.Error, match=message):
        from_d4rl(table([0, 1, 2, 3], terminals, **more))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 5), st.booleans()), min_size=1, max_size=5),
    st.sampled_from(["timeouts", "dones", "episode_terminals", "is_first", "episode_index"]),
    st.booleans(),
    st.none() | st.integers(1, 4),
)
def test_episodes_come_out_as_they_were_laid_end_to_end(episodes, name, has_next, limit):
    rows, expected = [], []
    for number, (steps, is_terminal) in enumerate(episodes):
        seen = []
        for t in range(steps):
            is_last = t == steps - 1
            marks = {"timeouts": is_last and not is_terminal, "is_first": not t}
            mark = (marks | {"episode_index": number}).get(name, is_last)
            rows.append((10 * number + t, is_last and is_terminal, mark))
            seen.append(10 * number + t)
            if is_last or len(seen) == limit:
                seen += [seen[-1] + 1] if has_next else [seen[-1]] * rows[-1][1]
                expected += [">".join(map(str, seen)) + "XT"[rows[-1][1]]] * (len(seen) > 1)
                seen = []
    seen, terminals, marks = map(np.array, zip(*rows, strict=True))
    data = table(seen, terminals, next_observations=seen + 1 if has_next else None)
    try:
        assert told(data | {name: marks}, max_episode_steps=limit) == expected
    except rltask.Error as error:  # Only where most rows would be lost.
        is_mostly_lost = sum(episode.count(">") for episode in expected) * 2 < len(rows)
        assert (is_mostly_lost, "episodes of one step" in str(error)) == (True, True)  # noqa: PT017


def test_reagents_count_of_steps_is_no_episodes_id():
    data = table([0, 1, 10, 11], mdp_id=[0, 0, 1, 1], sequence_number=[0, 1, 0, 1])
    assert told(data) == ["0>1X", "10>11X"]
