"""Configs that runs saved, today and in earlier releases."""

import pytest

from common.errors import InputError
from common.settings.presets import FAST_RECIPE
from common.settings.saved import to_toml
from tests.support import ROOT, parse, write

DATA = ("--data-train=/t", "--data-val=/v")
OLD = ROOT / "tests/stored/fast-0.2.0.toml"


def recipe_of(settings):
    return {name: getattr(settings, name) for name in FAST_RECIPE}


@pytest.mark.parametrize("flags", [[], ["--recipe=fast"]])
def test_a_config_of_0_2_0_keeps_its_loss_and_demands_no_path(flags):
    settings = parse("--config", OLD, *flags)
    assert recipe_of(settings) == FAST_RECIPE | {"loss": "softmax"}
    assert (settings.fused, settings.cuda_graph) == (None, None)


def test_a_config_of_0_3_0_keeps_its_loss_and_a_path_that_was_turned_off(tmp_path):
    text = OLD.read_text().replace("fused = true", "fused = false") + 'loss = "sigmoid"\n'
    settings = parse("--config", write(tmp_path / "config.toml", text))
    assert (recipe_of(settings), settings.fused) == (FAST_RECIPE, False)


def test_an_old_config_is_known_after_it_was_edited_on_windows(tmp_path):
    text = "\ufeff" + OLD.read_text().replace("resume = false\n", "").replace("\n", "\r\n")
    assert parse("--config", write(tmp_path / "config.toml", text)) == parse("--config", OLD)


def test_spelling_out_all_of_the_recipe_but_its_loss_keeps_the_recipes_loss(tmp_path):
    spelled = {name: value for name, value in FAST_RECIPE.items() if name != "loss"}
    spelled["recipe"] = "fast"
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in spelled.items()]
    file = write(tmp_path / "run.toml", "".join(f'{n} = "{v}"\n' for n, v in spelled.items()))
    assert parse(*flags, *DATA).loss == parse("--config", file, *DATA).loss == "sigmoid"


def test_a_saved_config_is_untouched_by_a_later_recipe(tmp_path, monkeypatch):
    settings = parse("--recipe=fast", "--fused", *DATA)
    file = write(tmp_path / "config.toml", to_toml(settings))
    monkeypatch.setitem(FAST_RECIPE, "clip_global_norm", 1.0)  # unset, so the file has no line
    assert parse("--config", file) == parse("--config", file, "--recipe=fast") == settings
    assert parse("--config", write(tmp_path / "on_top.toml", 'base = "config.toml"')) == settings


def test_a_config_of_a_later_release_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"config\.toml has format_version 2; upgrade"):
        parse("--config", write(tmp_path / "config.toml", "format_version = 2"))
