"""PPO, with the settings in conf/ppo.yaml.

export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 PET_RDZV_BACKEND=c10d PET_RDZV_CONF=store_type=file  # loopback only
torchrun --nproc-per-node 2 examples/train_ppo.py model.path=... data.train=... rewards=[...]
"""

from nemo_rlhf.cli.main import train_script

if __name__ == "__main__":
    train_script("ppo", __file__)
