"""The newest weights and optimizer state, saved by Orbax."""

from typing import Any

import jax
import orbax.checkpoint as ocp
from jaxtyping import PyTree

from specjax.training.hosts import is_leader, wait_for_all
from specjax.training.storage import AnyPath, absolute, in_bucket, remove_folder

_FOLDER = "checkpoints"


def saved_step(output: AnyPath) -> int | None:
    """That of the newest whole checkpoint."""
    steps = [int(path.name) for path in output.glob(f"{_FOLDER}/[0-9]*") if _is_whole(path)]
    return max(steps, default=None)


def _is_whole(path: AnyPath) -> bool:
    # On a disk Orbax ends a save by renaming its folder, and in a bucket by adding a file.
    return path.name.isdecimal() and (
        not in_bucket(path) or ocp.utils.is_checkpoint_finalized(path)
    )


def _is_interrupted(path: AnyPath) -> bool:
    return ".orbax-checkpoint-tmp" in path.name or (path.name.isdecimal() and not _is_whole(path))


class Checkpoints:
    """The newest training state. A save runs in the background and appears whole or not at all."""

    def __init__(self, output: AnyPath) -> None:
        directory = absolute(output / _FOLDER)
        if is_leader():
            for path in list(filter(_is_interrupted, directory.glob("*"))):
                remove_folder(path)
        wait_for_all("cleaned", directory)
        self._manager = ocp.CheckpointManager(
            directory, options=ocp.CheckpointManagerOptions(max_to_keep=1)
        )

    @property
    def step(self) -> int | None:
        return self._manager.latest_step()

    def save(self, step: int, state: PyTree) -> None:
        if step != self.step:
            self._manager.save(step, args=ocp.args.StandardSave(_named_leaves(state)), force=True)

    def restore(self, like: PyTree) -> PyTree:
        """The saved state in the shardings of `like`, which may be on another mesh."""
        named = _named_leaves(like)
        restored = self._manager.restore(self.step, args=ocp.args.StandardRestore(named))
        return jax.tree.unflatten(jax.tree.structure(like), [restored[name] for name in named])

    def close(self) -> None:
        """Waits for the save in progress."""
        self._manager.close()


def _named_leaves(state: PyTree) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }
