import json

import pytest

from specjax.drafters.learned import DrafterConfig
from specjax.models import ModelConfig
from specjax.prompts import read_rows
from specjax.sampling import SamplingParams
from specjax.training import read_config
from tests.support import ROOT, shared_file

RECIPES = sorted((ROOT / "configs").glob("*.yaml"))
LARGE_RECIPES = [path for path in RECIPES if path.stem.endswith(("gpu", "tpu"))]


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
def test_a_recipe_loads(path):
    config = read_config(path)
    assert SamplingParams(**config.generation).max_new_tokens < config.sequence_length


@pytest.mark.parametrize("path", LARGE_RECIPES, ids=lambda path: path.stem)
def test_a_recipes_drafter_fits_its_target(path):
    config = read_config(path)
    published = shared_file(f"configs/{config.target.split('/')[1]}.json")
    target = ModelConfig.from_dict(json.loads(published.read_text()))
    drafter = DrafterConfig.for_target(target, config.drafter.kind, **config.drafter.options)
    assert drafter.has_reduced_vocabulary
    assert target.attention.num_kv_heads % config.mesh.get("model", 1) == 0


def test_the_laptop_recipe_finds_its_prompts_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [file] = read_config(ROOT / "configs/laptop.yaml").data
    assert len({row.prompt() for row in read_rows(file.path)}) == 64
