"""`fit`: from demonstrations and settings to a model."""

from typing import Any

from distirl_jax.algorithms.optimizers import Optimizer
from distirl_jax.algorithms.state import Loss, Update
from distirl_jax.config import Config
from distirl_jax.data.demonstrations import Demonstrations
from distirl_jax.distributions import RewardFamily
from distirl_jax.errors import DivergenceError
from distirl_jax.inference.model import Model
from distirl_jax.networks import Networks
from distirl_jax.pipeline import ROOT_RUN, fit_configs
from distirl_jax.risk import Distortion
from distirl_jax.storage.paths import PathLike
from distirl_jax.storage.records import Command
from distirl_jax.training.loop import ProgressCallback
from distirl_jax.training.options import DiagnosticCallback, RunOptions


def fit(
    demos: Demonstrations,
    config: Config | None = None,
    *,
    seeds: int = 1,
    seed: int = 0,
    episodes: int | None = None,
    extra_data: Any = None,
    env: Any = None,
    env_steps: int | None = None,
    transitions: Any = None,
    impossible: Any = None,
    reward_features: Any = None,
    std_features: Any = None,
    test_data: Any = None,
    state_coordinates: Any = None,
    out: PathLike | None = None,
    checkpoint_every: int = 1000,
    resume: bool = False,
    devices: int | None = None,
    parallel: str = "seeds",
    eval_env: Any = None,
    eval_every: int = 1000,
    eval_episodes: int = 5,
    wandb_project: str | None = None,
    on_progress: ProgressCallback | None = None,
    on_check: DiagnosticCallback | None = None,
    command: Command | None = None,
    family: type[RewardFamily] | None = None,
    distortion: Distortion | None = None,
    networks: Networks | None = None,
    optimizer: Optimizer | None = None,
    critic_loss: Loss | None = None,
    policy_loss: Loss | None = None,
    reward_loss: Loss | None = None,
    update: Update | None = None,
) -> Model:
    """Learns a reward distribution, a critic and a policy, with all seeds in one program.

    Args:
      demos: The demonstrations.
      config: The settings. By default, `Config()`.
      seeds: The number of independent runs, with the seeds `seed`, `seed + 1` and so on.
      seed: The first seed.
      episodes: Use only this many episodes, from the start.
      extra_data: Transitions of any quality, as `Demonstrations` or a source. Their rewards and
        groups are never read.
      env: A simulator: a Gymnasium id, a function that creates the environment, or a list with one
        for each seed. Training starts offline, and then adds the learner's own transitions. The
        environment's reward is never read.
      env_steps: Sets `config.env_steps`, the maximum number of environment steps of each seed.
      transitions: For the exact algorithm: "counted", "next_state" (the action names the next
        state), probabilities of shape [states, actions, states], or a table with the columns
        state, action, next_state and probability; either may be a file. The default is
        "next_state" if every step agrees with that, else "counted".
      impossible: Actions that cannot be taken: "stay", "untried", a list of (state, action), a
        table with those columns, or a boolean mask of shape [states, actions].
      reward_features: A table or its file, with the columns state, optionally action, and one for
        each feature. The exact algorithm then fits a mean reward that is linear in them.
      std_features: Likewise for the log standard deviation. It requires `use_rewards` or groups
        with different risk measures.
      test_data: `Demonstrations` or a source, on which `diagnostics["held_out"]` scores the model.
      state_coordinates: A table or its file with the columns state, x and y, for the report's maps.
      out: A new or empty directory, or a bucket's URL, for metrics, checkpoints and the model.
      checkpoint_every: Steps between checkpoints. Ctrl-C and SIGTERM also write one.
      resume: Continue the run in `out`, start it if there is none, or load it if it is finished.
      devices: The number of devices: by default one or, after `connect`, those of all hosts.
      parallel: What is sharded over the devices: the "seeds", or each "batch".
      eval_env: A Gymnasium id, or a function that creates the environment. Each seed's mean return
        in it is logged as the metric `eval_return`. It never affects training or selects a model.
      eval_every: Steps between those evaluations. The last step has one too.
      eval_episodes: The number of episodes of each.
      wandb_project: A Weights & Biases project that also receives the metrics and the settings.
      on_progress: Called on the host with a `Progress` after each chunk of steps.
      on_check: Called with a name, the completed work and the total, during the diagnostics.
      command: What `distirl train` records of its flags in `out`.
      family: A subclass of `RewardFamily`, in place of `config.reward_family`.
      distortion: A function on [0, 1], in place of `config.risk`.
      networks: Flax modules, in place of the built-in MLPs.
      optimizer: An optax optimizer, or a function of the learning rate that returns one.
      critic_loss, policy_loss, reward_loss: Functions `(state, batch, noise) -> (loss, metrics)`.
      update: A whole step, `(state, batch, key) -> (state, metrics)`.

    Returns:
      The final model, as an ensemble of the seeds that did not diverge.
    """
    options = RunOptions(
        seeds=seeds,
        seed=seed,
        out=out,
        checkpoint_every=checkpoint_every,
        resume=resume,
        devices=devices,
        parallel=parallel,
        eval_env=eval_env,
        eval_every=eval_every,
        eval_episodes=eval_episodes,
        wandb_project=wandb_project,
        on_progress=on_progress,
        on_check=on_check,
        command=command,
    )
    problem_arguments = {
        "episodes": episodes,
        "extra_data": extra_data,
        "env": env,
        "env_steps": env_steps,
        "transitions": transitions,
        "impossible": impossible,
        "reward_features": reward_features,
        "std_features": std_features,
        "test_data": test_data,
        "state_coordinates": state_coordinates,
        "family": family,
        "distortion": distortion,
        "networks": networks,
        "optimizer": optimizer,
        "critic_loss": critic_loss,
        "policy_loss": policy_loss,
        "reward_loss": reward_loss,
        "update": update,
    }
    configs = {ROOT_RUN: config or Config()}
    with fit_configs(demos, configs, options, problem_arguments) as ((result,), _):
        if isinstance(result, DivergenceError):
            raise result
        return result
