"""ART's `dev` options, as plain dicts. Those with a meaning here are mapped, and the rest are reported."""

import warnings
from collections.abc import Mapping
from typing import Any

from art_hipfire.common.train_settings import LoRAConfig, OptimizerSettings

__all__ = [
    "EngineArgs",
    "InitArgs",
    "InternalModelConfig",
    "LoRAConfig",
    "PeftArgs",
    "TrainConfig",
    "TrainerArgs",
]

InternalModelConfig = InitArgs = EngineArgs = PeftArgs = TrainerArgs = TrainConfig = dict

# For each of ART's options, whether it configures the engine or the LoRA adapter here, and under what name.
_EQUIVALENTS = {
    "init_args.max_seq_length": ("engine", "context"),
    "init_args.dtype": ("engine", "dtype"),
    "engine_args.max_model_len": ("engine", "context"),
    "engine_args.max_num_seqs": ("engine", "slots"),
    "engine_args.dtype": ("engine", "dtype"),
    "peft_args.r": ("lora", "rank"),
    "peft_args.lora_alpha": ("lora", "alpha"),
    "peft_args.target_modules": ("lora", "target_modules"),
}
# The fields of Tinker's `AdamParams` that have another name here.
_ADAM_PARAMS = {
    "beta1": "adam_beta1",
    "beta2": "adam_beta2",
    "eps": "adam_epsilon",
    "grad_clip_norm": "max_grad_norm",
}
# Options of ART's `train` that do not exist here, each with the value at which it does nothing.
_SWITCHED_OFF = {
    "advantage_balance": 0.0,
    "allow_training_without_logprobs": False,
    "grad_accumulation_sequences": None,
    "kimi_k2_tau": None,
    "kl_penalty_source": "current_learner",
    "kl_ref_adapter_path": None,
    "loss_fn_config": None,
    "mask_prob_ratio": False,
    "max_negative_advantage_importance_sampling_weight": None,
    "num_trajectories_learning_rate_multiplier_power": 0.0,
    "packed_sequence_length": None,
    "plot_tensors": False,
    "precalculate_logprobs": False,
    "save_checkpoint": True,
    "scale_learning_rate_by_reward_std_dev": False,
    "truncated_importance_sampling": None,
}


def map_internal_config(config: Mapping[str, Any] | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the engine's options and the adapter's from an `_internal_config`, and warns of the rest."""
    found: dict[str, dict[str, Any]] = {"engine": {}, "lora": {}}
    flat = {}
    for section, options in (config or {}).items():
        if isinstance(options, Mapping):
            flat |= {f"{section}.{key}": value for key, value in options.items()}
        else:
            flat[section] = options
    for name, (part, option) in _EQUIVALENTS.items():
        value = flat.pop(name, None)
        if value is not None:
            found[part][option] = value
    for name in OptimizerSettings.model_fields:  # `optimizer_defaults` reads these
        flat.pop(f"trainer_args.{name}", None)
    if flat:
        warnings.warn(f"these _internal_config options have no effect here: {', '.join(flat)}", stacklevel=4)
    return found["engine"], found["lora"]


def optimizer_defaults(config: Mapping[str, Any] | None) -> dict[str, Any]:
    """The optimizer's settings in an `_internal_config`. Those of a call to `train` or `train_sft` win."""
    given = dict((config or {}).get("trainer_args") or {})
    found = {name: given[name] for name in OptimizerSettings.model_fields if given.get(name) is not None}
    return OptimizerSettings(**_zero_does_not_clip(found)).model_dump(exclude_unset=True)


def map_train_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of a call to `train`, with ART's under their names here, or left out if they do nothing."""
    settings = {
        key: value
        for key, value in options.items()
        if key not in _SWITCHED_OFF or value != _SWITCHED_OFF[key]
    }
    if settings.pop("logprob_calculation_chunk_size", None) is not None:
        warnings.warn("logprob_calculation_chunk_size has no effect here", stacklevel=3)
    if not settings.pop("normalize_advantages", True):
        settings["scale_rewards"] = False
    if (adam := settings.pop("adam_params", None)) is not None:
        renamed = {_ADAM_PARAMS.get(name, name): value for name, value in dict(adam).items()}
        for name, value in _zero_does_not_clip(renamed).items():
            if settings.setdefault(name, value) != value:
                raise ValueError(f"{name} is {settings[name]}, but adam_params sets it to {value}")
    return settings


def _zero_does_not_clip(settings: dict[str, Any]) -> dict[str, Any]:
    """Tinker and transformers write 0 where `max_grad_norm` takes None."""
    return settings | {"max_grad_norm": None} if settings.get("max_grad_norm") == 0 else settings
