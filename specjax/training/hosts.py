"""What the processes of one run must agree on."""

import jax
import numpy as np
from jax.experimental import multihost_utils

from specjax.training.storage import AnyPath, forget_listings


def is_leader() -> bool:
    """Of several processes that share a folder, only the first writes plain files."""
    return jax.process_index() == 0


def wait_for_all(name: str, folder: AnyPath) -> None:
    """Afterwards, each sees what the others wrote to `folder`."""
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)
    forget_listings(folder)


def as_the_leader_has_it(flags: np.ndarray) -> np.ndarray:
    if jax.process_count() == 1:
        return flags
    return np.asarray(multihost_utils.broadcast_one_to_all(flags), bool)
