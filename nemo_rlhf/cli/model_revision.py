"""The Hub revision of a training run's initial model."""

from nemo_rlhf.data.settings import ModelSettings
from nemo_rlhf.training.branch import Branch
from nemo_rlhf.training.run_folder import NotARun, RunFolder


def find_model_revision(model: ModelSettings, run: RunFolder, branch: Branch | None) -> str | None:
    """Return the commit that `run` or its parent recorded for `model`, or else `model.revision`.

    A branch or tag on the Hub may have moved since the first launch, so it is not resolved again.
    """
    for candidate in [run, branch.parent] if branch else [run]:
        try:
            description = candidate.description()
        except NotARun:
            continue
        recorded = description["model"]
        if model.path == recorded["path"] and model.revision in (None, recorded.get("revision")):
            return description["model_revision"] or model.revision
    return model.revision
