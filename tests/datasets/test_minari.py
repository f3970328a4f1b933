import csv
import dataclasses
import json
import os
import shutil

import gymnasium
import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from PIL import Image

import rltask
from rltask import ReplayStore, RLTask
from rltask.cli import main
from rltask.datasets import from_d4rl, from_minari, to_minari
from tests.helpers import assert_same, contents, episode, task_of, write

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Minari asks for an author.

SEEN = spaces.Dict(
    image=spaces.Box(0, 255, (40, 40, 3), np.uint8),
    pair=spaces.Tuple([spaces.Discrete(5, start=-2), spaces.Box(-1, 1, (2,), np.float64)]),
    say=spaces.Text(9),
)
DONE = spaces.Dict(keys=spaces.MultiBinary(3), move=spaces.MultiDiscrete([3, 4]))


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    monkeypatch.chdir(tmp_path)


def samples(space, n):
    if isinstance(space, spaces.Dict):
        return {key: samples(part, n) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(samples(part, n) for part in space)
    values = [space.sample() for _ in range(n)]
    return values if isinstance(space, spaces.Text) else np.array(values)


def buffer(n, terminated, truncated, **changes):
    last = np.arange(n) == n - 1
    infos = {"lives": np.arange(n + 1) + 3, "inner": {"word": ["é"] * (n + 1)}}
    given = {"rewards": np.arange(n) / 10, "seed": n, "options": {"level": 2}, "infos": infos}
    given |= {"terminations": last & terminated, "truncations": last & truncated}
    return EpisodeBuffer(
        observations=samples(SEEN, n + 1), actions=samples(DONE, n), **given | changes
    )


def create(name, buffers, **options):
    options = {"observation_space": SEEN, "action_space": DONE, "jpeg_encoding": False} | options
    return minari.create_dataset_from_buffers(name, buffers, **options)


def assert_equal(ours, theirs):
    for name in ("observation_space", "action_space", "env_spec", "total_steps"):
        assert getattr(ours, name) == getattr(theirs, name)
    assert_same(
        *([dataclasses.asdict(e) for e in own.iterate_episodes()] for own in (ours, theirs))
    )
    indices = range(len(theirs))
    assert_same(*(list(own.storage.get_episode_metadata(indices)) for own in (ours, theirs)))


@pytest.mark.parametrize("jpeg_encoding", [False, True])
def test_a_data_set_comes_back_equal_through_a_save(jpeg_encoding):
    SEEN.seed(0), DONE.seed(0)
    endings = [(True, False), (False, True), (True, True), (False, False)]
    buffers = [buffer(n + 1, *ending) for n, ending in enumerate(endings)]
    theirs = create("aa/b-v0", buffers, jpeg_encoding=jpeg_encoding, author="model")
    assert main(["convert", "minari:aa/b-v0", "saved", "--compression=zstd"]) == 0
    held = ReplayStore.load("saved/task.pkl").trajectories()
    assert [(t.terminated, t.truncated) for t in held] == [*endings[:2], endings[0], endings[3]]
    assert held[1].extras["lives"].tolist() == [4, 5]
    assert main(["convert", "saved", "minari:cc/d/e-v1"]) == 0
    assert_equal(ours := minari.load_dataset("cc/d/e-v1"), theirs)
    assert (ours.id, ours.storage.metadata["author"]) == ("cc/d/e-v1", {"model"})
    assert set(minari.list_local_datasets()) == {"aa/b-v0", "cc/d/e-v1"}


def test_what_minaris_own_collector_wrote_comes_back_equal():
    env = minari.DataCollector(
        gymnasium.make("Pendulum-v1", max_episode_steps=9), record_infos=True
    )
    for seed in range(3):
        env.reset(seed=seed)
        while not env.step(np.float32([seed / 2]))[3]:
            pass
    theirs = env.create_dataset("pendulum-v0")
    assert_equal(ours := to_minari(from_minari(theirs), "again-v0"), theirs)
    assert ours.recover_environment().spec.max_episode_steps == 9


def test_pieces_are_joined_and_an_open_episode_is_truncated():
    store = ReplayStore()
    writer = write(store, [0, 1, 2], extras={"x": 7})
    write(store, [10, 11], extras={"x": 8})
    writer.step(2, 5, 3, terminated=True, epoch=1, extras={"x": 9})
    first, second = to_minari(store, "a-v0")
    assert (first.observations.tolist(), first.rewards.tolist()) == ([0, 1, 2, 3], [1, 1, 5])
    assert (first.terminations.tolist(), first.infos["x"].tolist()) == ([0, 0, 1], [0, 7, 7, 9])
    assert (second.truncations.tolist(), second.terminations.tolist()) == ([1], [0])


def test_a_task_gives_its_spaces_and_its_pixels_exactly():
    task = RLTask("ALE/Pong-v5", 1, max_steps=30, num_stacked_frames=4, seed=0)
    written = to_minari(task, "pong-v0")
    assert written.action_space == task.action_space
    assert_same(written[0].observations, task.trajectories[0][0].to_np().observations)


def test_awr_learns_offline_from_a_data_set():
    task, noise = RLTask("CartPole-v1", [], seed=0), np.random.default_rng(0).logistic
    task.collect_trajectories(
        lambda t: (int(t.last_observation @ [0, 2, 20, 5] > noise()), None), 9
    )
    task.save_to_file("run/task.pkl")
    assert main(["convert", "run", "minari:cartpole/awr-v0"]) == 0
    assert minari.load_dataset("cartpole/awr-v0").action_space == spaces.Discrete(2)
    small = "hidden_sizes=[16]", "learning_rate=0.01", "batch_size=2", "updates_per_epoch=200"
    bindings = ["--gin=train.n_epochs=1", *(f"--gin=AWR.{binding}" for binding in small)]
    assert main(["train", "cartpole_awr_offline", *bindings]) == 0
    with open("runs/cartpole_awr_offline/metrics.csv") as file:
        last = list(csv.DictReader(file))[-1]
    assert (last["steps"], float(last["mean_return"]) > 200) == ("0", True)
    assert ReplayStore.load("runs/cartpole_awr_offline/task.pkl").n_steps == task.store.n_steps


def test_offline_data_of_another_environment_is_refused(capsys):
    to_minari(store_of([0, 1], 6), "cartpole/awr-v0", env="Acrobot-v1")
    assert main(["train", "cartpole_awr_offline"]) == 1
    message = capsys.readouterr().err
    assert "(4,)" in message
    assert "(6,)" in message


def test_infos_that_differ_between_episodes_can_be_left_out():
    create("a-v0", [buffer(2, True, False), buffer(2, True, False, infos={"other": np.ones(3)})])
    with pytest.raises(rltask.Error, match="episode 1 of a-v0.*infos=False"):
        from_minari("a-v0")
    assert from_minari("a-v0", infos=False).n_steps == 4


def test_each_info_is_aligned_by_its_own_length():
    infos = {"reset_too": np.arange(4), "steps_only": np.arange(3) + 11}
    theirs = create("a-v0", [buffer(3, True, False, infos=infos)])
    store = from_minari("a-v0")
    assert_same(store.trajectories()[0].extras, infos | {"reset_too": np.arange(1, 4)})
    assert_equal(to_minari(store, "b-v0"), theirs)


def test_metadata_that_says_once_that_no_info_had_a_reset_row_is_understood():
    theirs = create("a-v0", [buffer(3, True, False, infos={"x": np.ones(3), "y": np.ones(3)})])
    store = from_minari("a-v0")
    [rest] = store.metadata["minari"]["episodes"].values()
    rest["first_info"] = None
    assert_equal(to_minari(store, "b-v0"), theirs)


@pytest.mark.parametrize("inside", ["", "data", "data/main_data.hdf5"])
def test_a_data_set_is_read_by_its_path(inside, tmp_path, capsys):
    theirs = create("a-v0", [buffer(2, True, False), buffer(1, False, True)])
    path = os.path.join(shutil.copytree("minari/a-v0", "copy-v0"), inside)
    assert main(["convert", path, "saved"]) == 0
    saved = ReplayStore.load("saved/task.pkl")
    assert_equal(to_minari(saved, "b-v0"), theirs)
    for store in (from_minari(path), from_minari(tmp_path / path), from_d4rl(path)):
        assert_same(contents(store), contents(saved))
    assert main(["inspect", path]) == 1
    assert f"rltask convert {path} NEW" in capsys.readouterr().err


def test_a_main_file_without_its_metadata_is_named(capsys):
    create("a-v0", [buffer(2, True, False)])
    shutil.copy("minari/a-v0/data/main_data.hdf5", ".")
    assert main(["convert", "main_data.hdf5", "saved"]) == 1
    assert "metadata.json" in capsys.readouterr().err
    with pytest.raises(rltask.Error, match="metadata.json"):
        from_minari("main_data.hdf5")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        (
            "episode_1",
            np.zeros(1),
            "holds 2 episodes, but total_episodes in its metadata.json is 1",
        ),
        ("episode_0/terminations", [0, 1, 0], r"terminations has shape \(3,\)"),
        ("episode_0/truncations", [0, np.nan], "only 0 and 1"),
        ("episode_0/observations/pair/_index_0", [0, 0], "need 3 rows"),
        ("episode_0/infos/lives", np.ones(4), r"infos/lives has shape.*infos=False"),
        ("episode_0/rewards", h5py.ExternalLink("other.h5", "x"), "lies in another file"),
    ],
)
def test_episodes_that_do_not_add_up_are_named(name, value, message):
    create("a-v0", [buffer(2, True, False)])
    with h5py.File("minari/a-v0/data/main_data.hdf5", "a") as file:
        file.pop(name, None)
        file[name] = value
    with pytest.raises(rltask.Error, match=message):
        from_minari("a-v0")


@pytest.mark.parametrize(
    ("size", "form", "message"), [(40, "PNG", "not a JPEG"), (99, "JPEG", r"frame of \(99, 99\)")]
)
def test_only_jpeg_frames_of_the_declared_size_are_decoded(size, form, message):
    create("a-v0", [buffer(1, True, False)], jpeg_encoding=True)
    Image.new("RGB", (size, size)).save("frame", form)
    with h5py.File("minari/a-v0/data/main_data.hdf5", "a") as file:
        del file["episode_0/observations/image"]
        file["episode_0/observations/image"] = [np.fromfile("frame", np.uint8)] * 2
    with pytest.raises(rltask.Error, match=message):
        from_minari("a-v0")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"vectorization_mode": "sync", "vector_kwargs": {"copy": True}},
        {"vectorization_mode": "sync", "wrappers": [gymnasium.wrappers.TimeAwareObservation]},
    ],
)
def test_one_environment_is_recovered_from_a_vector(options):
    task = RLTask(gymnasium.make_vec("CartPole-v1", 2, max_episode_steps=7, **options), 1, seed=0)
    written = to_minari(task, "a-v0")
    env = written.recover_environment()
    assert (env.observation_space, env.spec.max_episode_steps) == (written.observation_space, 7)
    assert env.reset()[0] in written.observation_space


def store_of(actions, width):
    store = ReplayStore()
    store.add(rltask.Trajectory.from_arrays(np.zeros((3, width)), np.array(actions), [0, 0]))
    return store


@pytest.mark.parametrize(
    ("actions", "space"),
    [
        ([[0.5], [-2.0]], spaces.Box(-2, 2, (1,), np.float32)),
        ([[0.1], [-2.0]], spaces.Box(-2, 2, (1,), np.float64)),
        ([[0.5], [-3.0]], spaces.Box(-3, 2, (1,), np.float32)),
    ],
)
def test_values_are_written_exactly_and_within_their_spaces(actions, space):
    written = to_minari(store_of(actions, 3), "a-v0", env="Pendulum-v1")
    assert (written.action_space, written.action_space.dtype) == (space, space.dtype)
    assert_same(written[0].actions, np.array(actions, space.dtype))
    assert all(action in written.action_space for action in written[0].actions)
    assert written[0].observations[0] in written.recover_environment().observation_space


@pytest.mark.parametrize("actions", [[0.0, 1.0], [0, 2], [0, 0.5]])
def test_discrete_values_are_written_as_integers_or_refused(actions):
    store = store_of(actions, 4)
    if actions[1] == 1:
        assert_same(to_minari(store, "a-v0", env="CartPole-v1")[0].actions, np.arange(2))
    else:
        with pytest.raises(rltask.Error, match=r"not all lie in the space Discrete\(2\)"):
            to_minari(store, "a-v0", env="CartPole-v1")


def test_a_data_set_that_strays_from_its_spaces_comes_back_equal():
    theirs = create(
        "a-v0",
        [buffer(2, True, False)],
        action_space=spaces.Dict(keys=spaces.Box(5, 6, (3,)), move=DONE["move"]),
    )
    assert_equal(to_minari(from_minari("a-v0"), "b-v0"), theirs)


def test_an_episode_that_goes_on_after_its_end_is_refused():
    create("a-v0", [buffer(2, True, False, terminations=[True, True])])
    with pytest.raises(rltask.Error, match="step 0 is terminated"):
        from_minari("a-v0")


def test_a_data_set_that_would_have_minari_run_its_code_is_refused():
    file = create("a-v0", [buffer(1, True, False)]).storage.data_path / "metadata.json"
    about = json.loads(file.read_text())
    file.write_text(json.dumps({k: v for k, v in about.items() if k != "action_space"}))
    for given in ("a-v0", file.parent):
        with pytest.raises(rltask.Error, match="would run"):
            from_minari(given)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: from_minari("absent-v0"), "minari download absent-v0"),
        (lambda s: to_minari(s, "no-version"), "looks like"),
        (lambda s: to_minari(s, "../up-v0"), "looks like"),
        (lambda s: to_minari(s, "taken-v0"), "there already"),
        (lambda s: to_minari(s, "b-v0", env="Pendulum-v1"), "do not fit the space"),
        (lambda s: to_minari(ReplayStore(), "b-v0"), "no step"),
        (
            lambda s: s.add(episode(1, 1, extras={"x": [1j]})) or to_minari(s, "b-v0"),
            "real numbers",
        ),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing_behind(call, message):
    to_minari(store := task_of([episode(1, 2)]).store, "taken-v0")
    with pytest.raises(rltask.Error, match=message):
        call(store)
    assert os.listdir("minari") == ["taken-v0"]


def test_an_added_episodes_pieces_annotations_and_dataclasses_are_written():
    seen, old, new = dataclasses.make_dataclass("Seen", ["x"]), ReplayStore(), ReplayStore()
    (writer := old.writer()).reset(seen(0))
    for t in range(4):
        writer.step(0, 1, seen(t + 1), epoch=t)
    [batch] = old.transitions(4, sampler=rltask.samplers.Passes(shuffle=False))
    old.annotate(batch.keys, label=[5, 6, 7, 8])
    new.add(old.trajectories())
    [written] = to_minari(new, "pieces-v0")
    assert written.observations["x"].tolist() == [0, 1, 2, 3, 4]
    assert written.infos["label"].tolist() == [0, 5, 6, 7, 8]


@pytest.mark.parametrize("infos", [True, False])
def test_step_discounts_come_back_beside_an_extra_named_discount(infos):
    given = {"extras": {"discount": [7, 8]}, "discounts": [0.5, -1]}
    (store := rltask.ReplayStore()).add(
        rltask.Trajectory.from_arrays([0, 1, 2], [0, 1], [1, 1], **given)
    )
    to_minari(store, "discounted-v0")
    [back] = from_minari("discounted-v0", gamma=1, infos=infos).trajectories()
    assert (back.discounts.tolist(), back.to_np().returns.tolist()) == ([0.5, -1], [1.5, 1])
    assert list(back.extras or ()) == ["discount"] * infos
