"""The Megatron models of a run: the actor, and a reference and a critic where the method has them."""

from dataclasses import replace

from nemo_rlhf.actor.megatron_actor import MegatronActor
from nemo_rlhf.actor.settings import ActorSettings, OptimSettings
from nemo_rlhf.cli.session import Session
from nemo_rlhf.engines.memory import DeviceMemory, ResidentActor
from nemo_rlhf.pretrained import Pretrained


def load_actor(
    settings: ActorSettings,
    session: Session,
    memory: DeviceMemory,
    source: Pretrained,
    optim: OptimSettings | None,
    *,
    seed: int = 0,
) -> ResidentActor:
    """Without `optim` it is frozen, and has no adapter."""
    own = settings if optim else replace(settings, lora_rank=0, lora_alpha=None, lora_targets=None)
    actor = MegatronActor(source, own, optim, session.world, session.dtype, seed=seed)
    memory.add_actor(actor.movable_weights, actor.movable_optimizer if optim else None)
    return ResidentActor(actor, memory)
