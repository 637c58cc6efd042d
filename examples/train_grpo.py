"""GRPO, with the settings in conf/grpo.yaml.

torchrun --nproc-per-node 2 examples/train_grpo.py model.path=... data.train=... rewards=[...]
"""

from nemo_rlhf.cli.main import train_script

if __name__ == "__main__":
    train_script("grpo", __file__)
