"""metrics.jsonl, and Lightning's loggers."""

import json
import os
from collections import deque
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from nemo_rlhf.errors import Paused, UserError
from nemo_rlhf.records import Metrics
from nemo_rlhf.training import atomic
from nemo_rlhf.training.provenance import text_hash
from nemo_rlhf.training.settings import ExperimentSettings


class MetricLog:
    """Only the first rank writes. The lines after `lines` describe work that a resumed run does again."""

    def __init__(
        self, folder: Path, settings: ExperimentSettings, description: Mapping[str, Any], lines: int, writes: bool
    ) -> None:
        self._path, self._writes = folder / "metrics.jsonl", writes
        self.kept_lines = atomic.keep_first_lines(self._path, lines) if writes else lines
        self._loggers = _open_loggers(folder, settings, description, _next_step(self._path)) if writes else []

    def write(self, step: int, iteration: int, metrics: Metrics) -> None:
        if self._writes:
            atomic.append_lines(self._path, [{"step": step, "iteration": iteration, **metrics}])
        for logger in self._loggers:
            logger.log_metrics(metrics, step)
            if type(logger).__name__ == "TensorBoardLogger":
                logger.experiment.flush()  # a kill would lose two minutes of steps, some of them saved

    def __enter__(self) -> "MetricLog":
        return self

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        has_failed = error is not None and not isinstance(error, Paused)
        for logger in self._loggers:
            logger.finalize("failed" if has_failed else "success")
            if type(logger).__name__ == "WandbLogger":
                # Lightning leaves this to W&B's exit handler, which reports a pause's exit status as a failure.
                logger.experiment.finish(exit_code=int(has_failed))


def check_loggers(settings: ExperimentSettings) -> None:
    for package, wanted in {"wandb": settings.create_wandb_logger, "mlflow": settings.create_mlflow_logger}.items():
        if wanted and not find_spec(package):
            raise UserError(f"exp_manager.create_{package}_logger needs {package}. Run `pip install {package}`.")


def _next_step(path: Path) -> int:
    with path.open("rb") as file:
        return next((json.loads(line)["step"] + 1 for line in deque(file, maxlen=1)), 0)


def _open_loggers(folder: Path, settings: ExperimentSettings, description: Mapping[str, Any], step: int) -> list[Any]:
    """TensorBoard forgets what it has from `step` on."""
    if not (settings.create_tensorboard_logger or settings.create_wandb_logger or settings.create_mlflow_logger):
        return []
    from pytorch_lightning import loggers  # takes seconds

    hyperparameters = {key: value for key, value in description.items() if key != "exp_manager"}
    record = folder / "logger_runs.json"
    run_ids = json.loads(record.read_bytes()) if record.exists() else {}

    def continued(kind: Any, id_argument: str, arguments: dict[str, Any]) -> Any:
        """The same arguments go on with the same run. Others may name another server, which would not know its id."""
        key = text_hash(json.dumps([id_argument, arguments], sort_keys=True).replace(str(folder.resolve()), ""))
        logger = kind(**{id_argument: run_ids.get(key)} | arguments)
        if key not in run_ids:  # MLflow refuses a new value, such as another trainer.max_time
            logger.log_hyperparams(hyperparameters)
            run_ids[key] = logger.version
            atomic.write_lines(record, [run_ids])
        return logger

    opened = []
    if settings.create_tensorboard_logger:
        opened.append(loggers.TensorBoardLogger(folder, "tensorboard", "", default_hp_metric=False, purge_step=step))
        opened[0].log_hyperparams(hyperparameters)
    if settings.create_wandb_logger:
        defaults = {"project": "nemo_rlhf", "name": folder.name, "save_dir": str(folder.resolve())}
        opened.append(continued(loggers.WandbLogger, "id", defaults | settings.wandb_logger_kwargs))
    if settings.create_mlflow_logger:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        store = os.environ.get("MLFLOW_TRACKING_URI", f"sqlite:///{folder.resolve() / 'mlflow.db'}")
        defaults = {"experiment_name": "nemo_rlhf", "run_name": folder.name, "tracking_uri": store}
        opened.append(continued(loggers.MLFlowLogger, "run_id", defaults | settings.mlflow_logger_kwargs))
    return opened
