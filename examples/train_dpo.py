"""DPO on a file of pairs, with the settings in conf/dpo.yaml.

torchrun --nproc-per-node 2 examples/train_dpo.py model.path=... data.train=...
"""

from nemo_rlhf.cli.main import train_script

if __name__ == "__main__":
    train_script("dpo", __file__)
