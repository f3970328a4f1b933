import collections
import os
import threading

import gin
import gymnasium
import jax
import numpy as np
import pytest

import rltask
from rltask import ReplayStore, RLTask
from rltask.checkpoint.files import paths
from rltask.distributed import RayCollector, ShardedStore
from rltask.samplers import Uniform
from tests.helpers import assert_same, contents, distinct, everything
from tests.real_ray.helpers import Numbered, Walk, Wide, Witness, ask, kill, normalized, obeying

GO = {"action": 1}


def walk_task(env=Walk, **options):
    return RLTask(env, [], **{"seed": 0, "n_replay_epochs": None} | options)


def assert_episodes_are_whole(store):
    """Every piece goes on where the last of its episode stopped, with that episode's number."""
    reached = {}
    for piece in store.trajectories():
        numbers, times = piece.to_np().observations.T
        before = reached.get(piece.episode_id, (numbers[0], 0))
        assert (set(numbers), times.tolist()) == (
            {before[0]},
            [*range(before[1], before[1] + len(piece))],
        )
        assert (piece.first_step, piece.terminated) == (times[0], times[-1] == 7)
        reached[piece.episode_id] = before[0], int(times[-1])
    assert len({number for number, _ in reached.values()}) == len(reached)


def test_synchronous_rounds_repeat_from_a_seed_and_episodes_go_on_across_them():
    tasks = [walk_task(n_envs=2, seed=seed) for seed in (1, 1, 2)]
    for task in tasks:
        with RayCollector(task, obeying, 2) as collector:
            returns = [collector.collect({"action": e}, 20, e) for e in (1, 2, 3)]
        assert returns == [[], [7] * 4, [7] * 4]
        assert (task.n_interactions(), task.n_trajectories()) == (60, 8)
        assert [set(everything(task.store, epochs=[e]).actions) for e in (1, 3)] == [{1}, {3}]
        assert_episodes_are_whole(task.store)
    assert_same(contents(tasks[0].store), contents(tasks[1].store))
    assert set(everything(tasks[0].store).dist_inputs).isdisjoint(
        everything(tasks[2].store).dist_inputs
    )


def test_runners_have_the_tasks_settings_its_gin_bindings_and_its_registered_id():
    gymnasium.register("Walk-v0", "tests.real_ray.helpers:Walk")
    gin.bind_parameter("Walk.length", 50)
    task = walk_task(
        "Walk-v0", max_steps=9, num_stacked_frames=3, info_keys=["t"], n_replay_epochs=1
    )

    def policy(params, observations, context, generator):
        return observations[:, 1, 0].astype(int), None

    with RayCollector(task, policy, 1) as collector:
        assert [collector.collect(None, 5, epoch) for epoch in (1, 2)] == [[], [9]]
    batch = everything(task.store)
    assert batch.observations[:, 1].tolist() == [[t - 2, t - 1, t] for t in (5, 6, 7, 8)] + [
        [0] * 3
    ]
    assert (batch.actions.tolist(), batch.extras["t"].tolist()) == (
        [3, 4, 5, 6, 0],
        [6, 7, 8, 9, 1],
    )
    assert not batch.terminated.any()


def test_asynchronous_steps_say_their_version_and_a_slow_runner_is_never_too_stale():
    with RayCollector(task := walk_task(), obeying, 3, max_staleness=2) as collector:
        slow = {ask(collector._runners[0], os.getpid): 0.1}
        for version in range(1, 13):
            collector.collect({"action": version, "sleep": slow}, 12, version)
    lags = collections.Counter()
    for epoch in task.store.epochs:
        batch = everything(task.store, epochs=[epoch])
        assert (batch.actions == batch.extras["policy_version"]).all()
        lags.update((epoch - batch.actions).tolist())
    assert (max(lags), lags.total()) == (2, task.n_interactions())
    assert_episodes_are_whole(task.store)


def by_episode(batch):
    order = np.lexsort(batch.observations["frame"][:, 1::-1, -1].T)
    return jax.tree.map(lambda leaf: leaf[order], batch._replace(keys=None))


def test_episodes_join_across_rounds_on_shards_as_in_the_tasks_store_under_the_same_limits(
    fresh, tmp_path
):
    import ray

    gin.bind_parameter("Wide.length", 13)
    limits = {"max_replay_steps": 100, "n_replay_epochs": 2, "compression": "zstd"}
    playing = {"n_envs": 2, "num_stacked_frames": 2, "max_steps": 10, "time_limit": 99}
    tasks = [walk_task(Wide, **playing, **limits) for _ in range(2)]
    stores = fresh(stack=tasks[0].store.stack, **limits), tasks[1].store

    def assert_alike():
        assert_same(*((store.epochs, store.n_steps, store.nbytes) for store in stores))
        for options in ({"n_step": 4}, {"epochs": [-1]}):
            assert_same(*(by_episode(everything(store, **options)) for store in stores))
        newest = [next(s.transitions(999, sampler=Uniform(newest=9))) for s in stores]
        assert_same(*(distinct(batch.observations["frame"]) for batch in newest))

    with (
        RayCollector(tasks[0], Numbered(), 2, store=stores[0]) as sharded,
        RayCollector(tasks[1], Numbered(), 2) as local,
    ):
        for epoch in [1] * 9 + [2, 3]:
            assert sharded.collect(None, 12, epoch) == local.collect(None, 12, epoch)
            if tasks[0].n_interactions() == 84:
                batch = next(stores[0].slices(64, 10, min_length=10))
                assert distinct(batch.observations["frame"][:, :, 1, 1]) == [list(range(10))]
                assert distinct(batch.actions[:, 0]) == [20, 21]
                np.testing.assert_allclose(batch.returns[:, 0], sum(0.99 ** np.arange(10)), 1e-6)
                goals = rltask.Hindsight(lambda a, *_: a[:, 0], share=1, strategy="final")
                batch = next(stores[0].transitions(99, goals=goals, stack=1))
                is_early = batch.observations["achieved_goal"].ravel() < 3
                assert batch.observations["desired_goal"][is_early].max() == 10
            if tasks[0].n_interactions() > 90:
                assert_alike()
        for _ in range(7):
            sharded.collect(None, 12, 3), local.collect(None, 12, 3)
        # Even a round that Ray would have sent along with its answer stays with its runner.
        sharded._launch(0, None, 200)
        references = [*sharded._arrival(*sharded._flights)[1].shipment.parcels.values()]
        kept = ray.experimental.get_object_locations(references).values()
        assert 0 < sum(own["object_size"] for own in kept) < 200 * 256
    assert_alike()
    assert min(stores[0].shard_steps) > 20
    assert tasks[0].store.n_steps == 0

    stores[0].save(path := tmp_path / "task.pkl")
    assert_same(contents(ReplayStore.load(path)), contents(stores[1]))
    stores[0].take_up(paths.resolve(path))
    seen = {key: np.zeros((38, *own.shape), own.dtype) for key, own in Wide().reset()[0].items()}
    made = rltask.Trajectory.from_arrays(seen, [0] * 37, np.ones(37))
    for store in stores:  # The oldest steps are still known, also within trajectories.
        store.add(made)
    assert_alike()


def test_an_error_in_the_environment_comes_with_its_traceback_and_a_crash_does_not_hang():
    with RayCollector(task := walk_task(), obeying, 1) as collector:
        collector.collect(GO, 2)
        with pytest.raises(KeyError) as raised:
            collector.collect({"action": 999}, 5)
        assert all(w in str(raised.value) for w in ("helpers.py", "in step", "wheels came off"))
        collector.collect(GO, 5)
        assert [own.truncated for own in task.store.trajectories()] == [True, False]
        with pytest.raises(rltask.Error, match="runner has died"):
            collector.collect({"action": 998}, 5)
    assert task.store.n_steps == 7
    with pytest.raises(rltask.Error, match="closed"):
        collector.collect(GO, 5)


def test_runners_that_no_node_has_room_for_are_not_awaited_for_ever():
    with pytest.raises(TimeoutError, match="ray status"):
        RayCollector(walk_task(), obeying, 1, actor_options={"num_cpus": 99}, timeout=1)


@pytest.mark.parametrize(
    "given",
    [
        {"n_runners": 0},
        {"max_staleness": -1},
        {"policy": lambda *_, lock=threading.Lock(): None},  # noqa: B008
        {"policy": lambda observations, context: None},
        {"actor_options": {"cpus": 1}},
        {"actor_options": {"max_concurrency": 2}},
        {"store": rltask.ReplayStore()},
    ],
)
def test_a_bad_argument_is_named(given):
    with pytest.raises(rltask.Error, match=f"^{next(iter(given))}="):
        RayCollector(walk_task(), **{"policy": obeying} | given)


@pytest.mark.parametrize("key", ["Walk.length", "%length"])
def test_a_binding_that_is_no_literal_reaches_the_runners(key):
    gin.parse_config("Walk.length = %length\nlength = 9")
    gin.bind_parameter(key, np.float64(2))
    with RayCollector(walk_task(), obeying, 1) as collector:
        assert collector.collect(GO, 4) == [2, 2]


def test_a_binding_that_cannot_be_sent_is_refused():
    task = walk_task()
    gin.bind_parameter("Walk.length", threading.Lock())
    with pytest.raises(rltask.Error, match="Walk.length=.*cannot be sent"):
        RayCollector(task, obeying, 1)


def test_a_constant_of_the_programs_reaches_the_runners():
    gin.constant("SHORT_WALK", 3)
    gin.parse_config("Walk.length = %SHORT_WALK")
    with RayCollector(walk_task(), obeying, 1) as collector:
        assert collector.collect(GO, 6) == [3, 3]


def test_a_restarted_runner_keeps_jax_off_the_gpu_before_it_unpickles_anything():
    def policy(params, observations, context, generator):
        return np.full(len(observations), params == "cpu"), None

    with RayCollector(task := walk_task(), policy, 1) as collector:
        kill(collector._runners[0])
        collector.collect(Witness(), 1)
    assert (collector.restarts, everything(task.store).actions.tolist()) == (1, [True])


def test_the_runners_normalising_statistics_are_saved_and_resumed(tmp_path):
    for turn in (1, 2):
        task = walk_task(normalized)
        if turn == 2:
            task.init_from_file(tmp_path / "task.pkl")
        with RayCollector(task, obeying, 1) as collector:
            collector.collect(GO, 70, turn)
        task.save_to_file(tmp_path / "task.pkl")
        assert round(task.env.obs_rms.count) == 80 * turn


def test_shards_cast_what_runners_play_and_keep_their_dtypes_over_a_load(tmp_path):
    task = walk_task(dtypes={"dist_inputs": "bfloat16", "actions": "int8"})
    with ShardedStore(2, dtypes=task.dtypes) as store:
        with pytest.raises(rltask.Error, match="has dtypes=.*int8.* task.s dtypes=.*int16"):
            RayCollector(walk_task(dtypes={"actions": "int16"}), obeying, 1, store=store)
        with RayCollector(task, obeying, 1, store=store) as collector:
            collector.collect(GO, 20)
            store.save(tmp_path / "s.pkl")
            store.take_up(paths.resolve(tmp_path / "s.pkl"))
            collector.collect(GO, 20)
            with pytest.raises(rltask.Error, match="actions is given 128"):
                collector.collect({"action": 128}, 20)
        store.add(rltask.Trajectory.from_arrays(np.zeros((2, 2)), [1.0], [0], dist_inputs=[0.1]))
        assert store.n_steps == 41
        for each in (store, rltask.ReplayStore.load(tmp_path / "s.pkl")):
            batch = next(each.transitions(9))
            assert (batch.dist_inputs.dtype.name, batch.actions.dtype.name) == ("bfloat16", "int8")
            assert each.dtypes == task.dtypes
