"""An upper bound on the timeouts that `huggingface_hub` reads from the environment."""

from huggingface_hub import constants

MAX_TIMEOUT_SECONDS = (2**31 - 1) // 1000  # 24 days: epoll takes milliseconds as a C int


def clamp_hub_timeouts() -> None:
    """Call this before a Hub request: httpcore2 2.19 passes the timeout to epoll, which raises OverflowError."""
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_TIMEOUT_SECONDS)
