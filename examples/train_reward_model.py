"""A Bradley-Terry reward model, with the settings in conf/reward_model.yaml.

export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 PET_RDZV_BACKEND=c10d PET_RDZV_CONF=store_type=file  # loopback only
torchrun --nproc-per-node 2 examples/train_reward_model.py model.path=... data.train=...
"""

from nemo_rlhf.cli.main import train_script

if __name__ == "__main__":
    train_script("reward_model", __file__)
