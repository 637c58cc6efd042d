"""Supervised fine-tuning, with the settings in conf/sft.yaml.

torchrun --nproc-per-node 2 examples/train_sft.py model.path=... data.train=...
"""

from nemo_rlhf.cli.main import train_script

if __name__ == "__main__":
    train_script("sft", __file__)
