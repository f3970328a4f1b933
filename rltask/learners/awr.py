"""Advantage-weighted regression (Peng, Kumar, Zhang and Levine, 2019; arXiv:1910.00177).

Each epoch plays some episodes, then repeats on slices from the task's recent epochs:

    critic:  minimise (V(s) - G)^2, where G is the TD(lambda) return
    actor:   maximise min(exp(A / temperature), max_weight) * log pi(a | s), where A = G - V(s)
"""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import gin
import jax
import jax.numpy as jnp
import numpy as np
import optax

from rltask import returns
from rltask.envs.spaces import choices_of, is_a
from rltask.episodes.trajectory import Trajectory, TrajectoryNp
from rltask.errors import InvalidArgument
from rltask.learners import networks
from rltask.learners.distributions import Categorical, FixedGaussian
from rltask.learners.fitting import DataCheck, check_whole
from rltask.learners.remote import MakeCollector, RunnerPolicy
from rltask.task import RLTask, player_of
from rltask.values import checks
from rltask.values.settings import fixed_arguments


class State(NamedTuple):
    """All that changes in training."""

    params: networks.Params
    optimizer_state: Any
    value_scale: jax.Array  # The critic's output is in these units.
    key: jax.Array


def _distribution_for(space: Any, std: float) -> Categorical | FixedGaussian:
    if is_a(space, "Discrete"):
        return Categorical(*choices_of(space))
    if is_a(space, "Box") and space.dtype.kind == "f":
        return FixedGaussian(space, std)
    problem = f"The environment's actions are {space}, but this learner needs"
    raise InvalidArgument(f"{problem} a Discrete or a float Box space.", "env")


class Actor(NamedTuple):
    """The policy, apart from the task, so that it can be sent to a runner."""

    space: Any
    distribution: Categorical | FixedGaussian

    def inputs(self, params: networks.Params, observation: Any) -> jax.Array:
        return networks.mlp(params, networks.features(self.space, observation, 0))

    def act(self, params: networks.Params, key: jax.Array, observation: Any) -> Any:
        key, action_key = jax.random.split(key)
        dist_inputs = self.inputs(params, observation)
        return (self.distribution.sample(action_key, dist_inputs), dist_inputs), key

    def act_on_each(self, params: networks.Params, key: jax.Array, observations: Any) -> Any:
        keys = jax.random.split(key, len(jax.tree_util.tree_leaves(observations)[0]))
        decisions, keys = jax.vmap(self.act, (None, 0, 0))(params, keys, observations)
        return decisions, keys[0]


@gin.configurable(module="rltask", denylist=["task", "collector"])
@fixed_arguments
class AWR:
    """Learns a policy for Discrete or Box actions. `RLTask.n_replay_epochs` sets its memory.

    Args:
        task: Where to play and store. Its seed and gamma are the learner's too.
        hidden_sizes: Of the actor's MLP, and of the critic's.
        learning_rate: Adam's.
        steps_per_epoch: Whole episodes are played until there are at least so many steps.
            With 0 it learns offline, from the task's `initial_trajectories` alone.
        evaluation_episodes: Offline, so many are played after each epoch, and not stored.
        updates_per_epoch: Gradient steps, each for both actor and critic.
        batch_size: Slices per update.
        slice_length: Steps per slice. The steps near an episode's ends lie in fewer slices than
            the others, so use the episodes' length where that is affordable.
        td_lambda: 0 bootstraps after one step, 1 only at the end of the slice.
        temperature: In standard deviations of the batch's advantages. Lower is greedier.
        max_weight: Caps a step's weight.
        action_std: The noise on continuous actions, as a share of half their range.
        collector: Makes a RayCollector of a policy, to play in place of the task.
    """

    policy_arguments: ClassVar = ("hidden_sizes", "action_std")

    def __init__(
        self,
        task: RLTask,
        *,
        hidden_sizes: Sequence[int] = (64, 64),
        learning_rate: float = 1e-3,
        steps_per_epoch: int = 2000,
        evaluation_episodes: int = 5,
        updates_per_epoch: int = 200,
        batch_size: int = 8,
        slice_length: int = 200,
        td_lambda: float = 0.95,
        temperature: float = 1.0,
        max_weight: float = 20.0,
        action_std: float = 0.3,
        collector: MakeCollector | None = None,
    ) -> None:
        hidden = networks.checked_sizes(hidden_sizes)
        self._task = task
        self._optimizer = optax.adam(checks.positive("learning_rate", learning_rate))
        self._steps_per_epoch = checks.integer("steps_per_epoch", steps_per_epoch, least=0)
        self._evaluations = checks.integer("evaluation_episodes", evaluation_episodes, least=0)
        self._updates_per_epoch = checks.integer("updates_per_epoch", updates_per_epoch)
        self._td_lambda = checks.fraction("td_lambda", td_lambda)
        self._temperature = checks.positive("temperature", temperature)
        self._max_weight = checks.positive("max_weight", max_weight)
        std = checks.positive("action_std", action_std)
        self._distribution = _distribution_for(task.action_space, std)
        # Converted observations need not lie in the environment's space.
        space = None if task.timestep_to_np else task.observation_space
        self._features = functools.partial(networks.features, space)

        # One position more than the steps, to bootstrap from. A fixed width compiles once.
        width = checks.integer("slice_length", slice_length) + 1
        self._batches = task.trajectory_batch_stream(
            batch_size, max_slice_length=width, include_final_state=True, pad_to=width
        )
        if not self._steps_per_epoch:
            check_whole(task)
        self._check = DataCheck(task)
        self.state = self._initial_state(hidden)
        actor = self._actor = Actor(space, self._distribution)
        if collector:
            networks.refuse_converter(task, "AWR on Ray")
        self._collector = collector and collector(RunnerPolicy(actor.act_on_each))
        self._act = jax.jit(actor.act)
        self._update = jax.jit(self._update_step)

    def _initial_state(self, hidden: list[int]) -> State:
        example = networks.numeric(next(self._batches))
        self._check(example)
        n_features = self._features(example.observations, 2).shape[-1]
        actor_key, critic_key, key = jax.random.split(networks.key_of(self._task.seed), 3)
        actor_sizes = [n_features, *hidden, self._distribution.size]
        params = {
            "actor": networks.init_mlp(actor_key, actor_sizes, output_scale=0.01),
            "critic": networks.init_mlp(critic_key, [n_features, *hidden, 1], output_scale=0.1),
        }
        sums = example.rewards if example.returns is None else example.returns
        typical_return = np.abs(sums).sum() / max(example.mask.sum(), 1)
        value_scale = jnp.float32(typical_return or 1)
        return State(params, self._optimizer.init(params), value_scale, key)

    @property
    def params(self) -> networks.Params:
        """What `apply` takes: the actor's."""
        return self.state.params["actor"]

    def apply(self, params: Any, observations: Any, key: jax.Array | None = None) -> Any:
        """Returns a batch's likeliest actions, or with a key samples."""
        if key is not None:
            return self._actor.act_on_each(params, key, observations)[0][0]
        inputs = jax.vmap(self._actor.inputs, (None, 0))(params, observations)
        return jax.vmap(self._distribution.mode)(inputs)

    def policy(self, trajectory: Trajectory) -> tuple[Any, Any]:
        """Samples an action. Pass this method to `task.play` to evaluate."""
        converter = self._task.timestep_to_np
        if converter is None:
            observation = trajectory.last_observation
        else:
            observations = trajectory[-1:].to_np(converter).observations
            observation = jax.tree_util.tree_map(lambda x: x[0], observations)
        (action, dist_inputs), key = self._act(
            self.params, self.state.key, networks.numeric(observation)
        )
        self.state = self.state._replace(key=key)
        return action, dist_inputs

    def train_epoch(self, epoch: int) -> tuple[list[float], dict[str, float]]:
        """Plays into `epoch` and learns. Returns the episodes' total returns, and mean losses."""
        goal = self._task.n_interactions() + self._steps_per_epoch
        totals = []
        while self._task.n_interactions() < goal:
            if self._collector:
                left = goal - self._task.n_interactions()
                totals += self._collector.collect(self.params, left, epoch)
            else:
                totals += self._play_on(epoch)
        history = []
        for _ in range(self._updates_per_epoch):
            batch, *endings = self._batches.next_with_discounts()
            self._check(batch := networks.numeric(batch))
            self.state, losses = self._update(self.state, batch, *endings)
            history.append(losses)
        if not self._steps_per_epoch:
            totals = [self._task.play(self.policy).total_return for _ in range(self._evaluations)]
        return totals, networks.mean_metrics(("actor_loss", "critic_loss"), history)

    def _play_on(self, epoch: int) -> list[float]:
        """Stores one trajectory. Returns its episode's total return, if it has played all of it."""
        self._task.collect_trajectories(self.policy, 1, epoch)
        player = player_of(self._task)
        is_whole = not (player.is_within_episode or np.isnan(player.return_so_far))
        return [player.return_so_far] * is_whole

    def _update_step(
        self, state: State, batch: TrajectoryNp, terminated: jax.Array, discounts: Any
    ) -> tuple[State, jax.Array]:
        gradient = jax.grad(self._loss, has_aux=True)
        gradients, losses = gradient(state.params, state.value_scale, batch, terminated, discounts)
        updates, optimizer_state = self._optimizer.update(gradients, state.optimizer_state)
        params = optax.apply_updates(state.params, updates)
        return state._replace(params=params, optimizer_state=optimizer_state), losses

    def _loss(
        self,
        params: networks.Params,
        scale: jax.Array,
        batch: TrajectoryNp,
        terminated: jax.Array,
        discounts: Any,
    ) -> tuple[jax.Array, jax.Array]:
        x = self._features(batch.observations, 2)
        values = networks.mlp(params["critic"], x)[..., 0] * scale
        mask = batch.mask[:, :-1]  # The last position only lends its value.
        mean = functools.partial(networks.masked_mean, mask)
        last_values = jnp.take_along_axis(values, mask.sum(1, keepdims=True).astype(int), 1)[:, 0]
        targets = returns.td_lambda(
            batch.rewards[:, :-1],
            values[:, :-1],
            last_values,
            mask=mask,
            terminated=terminated,
            gamma=self._task.gamma,
            lam=self._td_lambda,
            step_discounts=None if discounts is None else discounts[:, :-1],
        )
        errors = (jax.lax.stop_gradient(targets) - values[:, :-1]) / scale
        critic_loss = mean(jnp.square(errors))

        advantages = networks.standardized(jax.lax.stop_gradient(errors), mask)
        weights = jnp.minimum(jnp.exp(advantages / self._temperature), self._max_weight)
        dist_inputs = networks.mlp(params["actor"], x[:, :-1])
        actor_loss = -mean(
            weights * self._distribution.log_prob(dist_inputs, batch.actions[:, :-1])
        )
        return actor_loss + critic_loss, jnp.stack([actor_loss, critic_loss])
