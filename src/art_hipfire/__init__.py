"""Train tool-using agents by reinforcement learning, on the weights that sample them."""

from art_hipfire import dev
from art_hipfire.common.train_settings import LoRAConfig, TrainConfig, TrainResult, TrainSFTConfig
from art_hipfire.rl.distillation.teacher import TeacherError
from art_hipfire.rl.dynamic_sampling import gather_useful_groups
from art_hipfire.rl.losses import LossInputs, cispo_loss, importance_sampling_loss, ppo_loss
from art_hipfire.rollouts.branches import Branch
from art_hipfire.rollouts.capture import CaptureError, no_capture
from art_hipfire.rollouts.commands.run import CommandTrajectory, run_command
from art_hipfire.rollouts.evaluation.evaluate import evaluate
from art_hipfire.rollouts.evaluation.result import Evaluation
from art_hipfire.rollouts.gather import gather_trajectories, gather_trajectory_groups
from art_hipfire.rollouts.groups import TrajectoryGroup, trajectory_group
from art_hipfire.rollouts.model import Model, TrainableModel
from art_hipfire.rollouts.trajectories import (
    History,
    Messages,
    MessagesAndChoices,
    Tools,
    Trajectory,
    current_trajectory,
    trajectory,
)
from art_hipfire.runs.files import RunError
from art_hipfire.runs.loader import load_run
from art_hipfire.utils import retry

__all__ = [
    "Branch",
    "CaptureError",
    "CommandTrajectory",
    "Evaluation",
    "History",
    "LoRAConfig",
    "LossInputs",
    "Messages",
    "MessagesAndChoices",
    "Model",
    "RunError",
    "TeacherError",
    "Tools",
    "TrainConfig",
    "TrainResult",
    "TrainSFTConfig",
    "TrainableModel",
    "Trajectory",
    "TrajectoryGroup",
    "cispo_loss",
    "current_trajectory",
    "dev",
    "evaluate",
    "gather_trajectories",
    "gather_trajectory_groups",
    "gather_useful_groups",
    "importance_sampling_loss",
    "load_run",
    "no_capture",
    "ppo_loss",
    "retry",
    "run_command",
    "trajectory",
    "trajectory_group",
]
