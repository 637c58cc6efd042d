"""Online DPO, with the settings in conf/online_dpo.yaml.

export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 PET_RDZV_BACKEND=c10d PET_RDZV_CONF=store_type=file  # loopback only
torchrun --nproc-per-node 2 examples/train_online_dpo.py model.path=... data.train=... rewards=[...]
"""

from nemo_rlhf.cli.main import train_script

if __name__ == "__main__":
    train_script("online_dpo", __file__)
