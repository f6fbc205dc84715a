"""The settings of an engine's seats, on the host."""

import numpy as np

from specjax.sampling.batch import ARRAY_FIELDS, SamplingBatch, SamplingNeeds
from specjax.structures import PAD


class SettingsTable:
    """A `SamplingBatch` whose rows are replaced one at a time. They start idle."""

    def __init__(self, rows: int) -> None:
        idle = vars(SamplingBatch.stack([None]))
        self._columns = {name: idle[name].repeat(rows, axis=0) for name in ARRAY_FIELDS}

    def set(self, index: int, row: SamplingBatch) -> list[str]:
        """Returns the fields that changed, so that only those are sent to the device."""
        changed = []
        for name, column in self._columns.items():
            if (new := getattr(row, name)).shape[1:] != column.shape[1:]:
                width = max(new.shape[1], column.shape[1])
                new, column = _with_width(new, width), _with_width(column, width)
                self._columns[name] = column
            if new.tobytes() != column[index].tobytes():
                column[index] = new[0]
                changed.append(name)
        return changed

    def columns(self, needs: SamplingNeeds) -> dict[str, np.ndarray]:
        """With lists as wide as `needs` says. Rows with longer ones must not be used."""
        widths = {"bias_ids": needs.biases, "bias_values": needs.biases, "stop_ids": needs.stops}
        lists = {name: _with_width(self._columns[name], width) for name, width in widths.items()}
        return self._columns | lists


def _with_width(lists: np.ndarray, width: int) -> np.ndarray:
    missing = width - lists.shape[1]
    return (
        np.pad(lists, ((0, 0), (0, missing)), constant_values=PAD)
        if missing > 0
        else lists[:, :width]
    )
