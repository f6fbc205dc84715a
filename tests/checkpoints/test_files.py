"""Reading damaged safetensors files, and replacing files."""

import json
import os
import random

import numpy as np
import pytest

from specjax.checkpoints.files import replacing
from specjax.checkpoints.tensors import TensorFiles

ODD = [None, True, -1, 0, 1, 2, 8, 0.5, 2**31, 2**62, 2**63, 2**64 - 1, "", "F32", "BF16", "F4", {}]


def damaged_file(draw):
    header = {
        "a": {"dtype": "F32", "shape": [2, 1], "data_offsets": [0, 8]},
        "empty": {"dtype": "BF16", "shape": [0, 2], "data_offsets": [8, 8]},
        "__metadata__": {"format": "pt"},
    }
    for _ in range(draw.randrange(3)):
        value = draw.choice(
            [draw.choice(ODD), [0, *draw.choices(ODD, k=draw.randrange(3))], [2] + [1] * 70]
        )
        name = draw.choice(list(header))
        if not isinstance(header[name], dict):
            continue
        match draw.randrange(8):
            case 0:
                header[name] = value
            case 1:
                header[name] = list(header[name].values())
            case _:
                header[name][draw.choice(["dtype", "shape", "data_offsets", "other"])] = value
    text = json.dumps(header).encode()
    data = bytearray(len(text).to_bytes(8, "little") + text + bytes(8))
    if draw.random() < 0.3:
        start = draw.randrange(len(data))
        data[start : start + draw.choice([0, 1, 1, 999])] = draw.randbytes(draw.randrange(2))
    return data


def outcome(path, seed):
    path.write_bytes(damaged_file(random.Random(seed)))
    try:
        for tensor in TensorFiles([path]).values():
            np.array(tensor)
    except ValueError as error:
        assert path.name in str(error)
        return "refused"
    return "read"


def test_any_file_is_read_or_refused_by_name(tmp_path):
    outcomes = {outcome(tmp_path / "model.safetensors", seed) for seed in range(1500)}
    assert outcomes == {"read", "refused"}


def test_a_file_is_on_disk_before_it_replaces_another(tmp_path, monkeypatch):
    path, seen = tmp_path / "file", []
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", lambda _: seen.append(path.read_text()))
    with pytest.raises(KeyError), replacing(path) as partial:
        partial.write_text("half")
        raise KeyError
    assert list(tmp_path.iterdir()) == [path]
    with replacing(path) as partial:
        partial.write_text("new")
    assert seen == ["old", "new"]
