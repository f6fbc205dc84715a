"""Training a drafter against a frozen target: data, objectives and the loop."""

from specjax.training.config import TrainConfig, read_config
from specjax.training.run import TrainResult, train

__all__ = ["TrainConfig", "TrainResult", "read_config", "train"]
