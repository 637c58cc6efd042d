"""Ways to score a reply. Every `--help` imports this, so the verifiers load their libraries on first use."""

from nemo_rlhf.rewards.verifiers.instructions import follows_instructions
from nemo_rlhf.rewards.verifiers.maths import math_answer
from nemo_rlhf.rewards.verifiers.thinking import think_format

__all__ = ["follows_instructions", "math_answer", "think_format"]
