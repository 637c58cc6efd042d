"""The training methods, by their names on the command line."""

from nemo_rlhf.cli.online_schemas import GrpoConfig, OnlineDpoConfig, PpoConfig
from nemo_rlhf.cli.train_schemas import (
    DpoConfig,
    MetaRewardingConfig,
    RewardModelConfig,
    SelfRewardingConfig,
    SftConfig,
    TrainConfig,
)

METHODS: dict[str, type[TrainConfig]] = {
    "self_rewarding": SelfRewardingConfig,
    "meta_rewarding": MetaRewardingConfig,
    "online_dpo": OnlineDpoConfig,
    "grpo": GrpoConfig,
    "ppo": PpoConfig,
    "sft": SftConfig,
    "dpo": DpoConfig,
    "reward_model": RewardModelConfig,
}
