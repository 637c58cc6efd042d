from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from nemo_rlhf.actor.layout import expert_parallel_sizes, tensor_parallel_sizes
from nemo_rlhf.data.settings import TOKEN_BUDGET, ModelSettings
from nemo_rlhf.errors import UserError
from nemo_rlhf.families import family_of
from nemo_rlhf.launcher import LOCAL_TORCHRUN

Beta = Annotated[float, Field(ge=0, lt=1)]

Projection = Literal["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]

ATTENTION_PROJECTIONS = get_args(Projection)[:4]
HEAD_ROWS = {"cpu": 1024, "cuda": 4096}  # positions projected onto the vocabulary at a time


@dataclass(frozen=True, kw_only=True)
class ActorSettings(ModelSettings):
    tensor_model_parallel_size: PositiveInt = 1
    """Ranks that split each layer."""
    pipeline_model_parallel_size: PositiveInt = 1
    """Stages that split the layers. Ranks beyond TP × PP are data-parallel replicas."""
    expert_model_parallel_size: PositiveInt | None = None
    """Ranks of a stage that share out a mixture's experts: TP times a number of replicas. Default: TP."""
    sequence_parallel: bool = False
    """Also split the activations between layers among the tensor-parallel ranks. A mixture of experts always does."""
    recompute_activations: bool = False
    """Compute each layer again in the backward pass, to save memory."""
    token_budget: PositiveInt | None = None
    """Distinct tokens in a micro-batch; a longer example is one alone. Default: 1024 on a CPU, 8192 on a GPU."""
    lora_rank: NonNegativeInt = 0
    """Train LoRA adapters of this rank in place of the weights; 0 trains the weights."""
    lora_alpha: PositiveFloat | None = None
    """An adapter's output is scaled by this over its rank. Default: twice the rank."""
    lora_targets: Annotated[tuple[Projection, ...], Field(min_length=1)] | None = None
    """The projections that get an adapter. Default: all; in a mixture of experts, those of attention."""

    def __post_init__(self) -> None:
        if self.sequence_parallel and self.tensor_model_parallel_size == 1:
            raise UserError("model.sequence_parallel has no effect unless model.tensor_model_parallel_size exceeds 1.")
        if (self.lora_alpha or self.lora_targets) and not self.lora_rank:
            raise UserError("model.lora_alpha and model.lora_targets have no effect without model.lora_rank.")

    def budget_on(self, device_type: str) -> int:
        return self.token_budget or TOKEN_BUDGET[device_type]

    def expert_ranks(self, config: Any) -> int:
        return self.expert_model_parallel_size or (self.tensor_model_parallel_size if family_of(config).experts else 1)

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank if self.lora_alpha else 2.0

    def lora_targets_of(self, config: Any) -> tuple[str, ...]:
        possible = ATTENTION_PROJECTIONS if family_of(config).experts else get_args(Projection)
        if refused := [name for name in self.lora_targets or () if name not in possible]:
            raise UserError(f"model.lora_targets has {refused[0]}, and experts take no adapters. Use {list(possible)}.")
        return self.lora_targets or possible

    def check_layout(self, config: Any, ranks: int) -> None:
        tp, pp = self.tensor_model_parallel_size, self.pipeline_model_parallel_size
        heads, key_heads, layers = config.num_attention_heads, config.num_key_value_heads, config.num_hidden_layers
        if tp not in (tp_sizes := tensor_parallel_sizes(config)):
            has_experts = family_of(config).experts
            mlp = f"{config.num_experts} experts" if has_experts else f"an MLP of width {config.intermediate_size}"
            raise UserError(
                f"model.tensor_model_parallel_size={tp} does not suit a model with {heads} heads, {key_heads} of them "
                f"for keys, and {mlp}. These do: {tp_sizes}."
            )
        if pp > layers:
            raise UserError(f"model.pipeline_model_parallel_size={pp} exceeds the model's {layers} layers.")
        if ranks % (tp * pp):
            raise UserError(
                f"TP {tp} × PP {pp} needs a multiple of {tp * pp} ranks, and this job has {ranks}. "
                f"Start it with `{LOCAL_TORCHRUN} --nproc-per-node {tp * pp}`."
            )
        if (ep := self.expert_ranks(config)) not in (ep_sizes := expert_parallel_sizes(config, tp, ranks // pp)):
            raise UserError(
                f"model.expert_model_parallel_size={ep} must be a multiple of TP that divides the model's experts and "
                f"the {ranks // pp} ranks of a stage. These do: {ep_sizes}."
            )
        self.lora_targets_of(config)


@dataclass(frozen=True, kw_only=True)
class OptimSettings:
    lr: PositiveFloat = 1e-6
    """AdamW's peak learning rate."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """How the rate falls after the warm-up. It starts again with each iteration, and ignores `trainer.max_steps`."""
    min_lr_ratio: Annotated[float, Field(ge=0, le=1)] = 0.1
    """The share of the peak that the rate falls towards."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the rate rises to its peak."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay. Norms have none."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """Adam's decay rates."""
    clip_grad: NonNegativeFloat = 1.0
    """The largest gradient norm; 0 turns clipping off."""
    distributed: bool = True
    """Shard the optimizer's state among the data-parallel replicas."""
