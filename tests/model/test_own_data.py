"""A user's own photos: trained weights in, and predictions out."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from huggingface_hub import snapshot_download
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

import common as rn50
from common.checkpoint.weights import load_weights
from common.data.classes import align_with_model
from common.data.dataset import Dataset, Names
from common.data.formats.image_files import FileStore
from common.data.holdout import hold_out
from common.model.resnet import PIXEL_MEAN, PIXEL_STD, Network
from common.model.weights import Weights
from common.training.evaluation import Score
from common.training.transfer import transferred_state
from tests.support import CLASSES, encode, parse, picture, torchvision_resnet50, write

TIMM = "hf:timm/resnet50.a1_in1k"


def named_set(sizes, class_names=None):
    labels = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
    names = Names(f"{label}/{n}.jpg" for label, size in enumerate(sizes) for n in range(size))
    return Dataset(Path("set"), FileStore("set", names), labels, "folders", class_names)


def names_in(data):
    return set(map(data.store.source_name, range(len(data))))


@given(st.lists(st.integers(1, 40), min_size=1, max_size=6), st.floats(0.01, 0.99))
def test_each_class_gives_its_share_and_keeps_an_image(sizes, share):
    data = named_set([*sizes, 2])
    train, val = hold_out(data, share)
    assert names_in(train) | names_in(val) == names_in(data) and len(train) + len(val) == len(data)
    for label, size in enumerate(sizes):
        held = [name for name in names_in(val) if name.startswith(f"{label}/")]
        assert len(held) == (val.labels == label).sum()
        assert min(size - 1, 1) <= len(held) < size and abs(len(held) - share * size) <= 1


def test_the_held_out_part_hardly_changes_as_a_set_grows():
    before, after = (names_in(hold_out(named_set([n]), 0.2)[1]) for n in (100, 105))
    assert len(before - after) <= 5


def test_a_dense_layer_is_kept_only_for_classes_that_the_model_has():
    trained = Weights(Network(3).initial_state(0), 3, 32, ("a", "b", "c"))
    state, _ = transferred_state(trained, named_set([1, 1], ("c", "a")), Network(2))
    assert (state["fc.weight"] == trained.state["fc.weight"][[2, 0]]).all()
    state, _ = transferred_state(trained, named_set([1] * 3, ("a", "b", "d")), Network(3))
    assert not state["fc.weight"].any()
    assert (state["layer4.2.conv3.weight"] == trained.state["layer4.2.conv3.weight"]).all()


def test_mean_recall_shows_what_top_1_hides_and_few_classes_have_no_top_5():
    score = Score(np.array([96, 1, 0]), np.array([100, 4, 0]), 104)
    assert score.describe() == "top-1 93.27%  mean recall 60.50%  on 104 images"
    assert "top-5" in Score(np.ones(6), np.ones(6), 6).describe()


@pytest.mark.parametrize(
    ("word", "hint"),
    [
        ("--learning-rate", "--lr"),
        ("--weight-decay", "--wd"),
        ("--pretrained", "--init-weights"),
        ("--optimiser", "--optimizer"),
        ("--mixup", None),
        ("--dropout", None),
    ],
)
def test_an_unknown_flag_gets_only_a_good_suggestion(word, hint):
    with pytest.raises(rn50.InputError) as refusal:
        parse(word)
    assert str(refusal.value).partition("; ")[2] == (f"did you mean {hint}?" if hint else "")


@pytest.mark.slow
def test_transformers_folder_is_timms_network_under_other_names():
    """Microsoft's model is a conversion of timm's a1 weights."""
    folder = snapshot_download(
        "microsoft/resnet-50", allow_patterns=["*.safetensors", "config.json"]
    )
    theirs, timms = load_weights(Path(folder)), load_weights(Path(TIMM))
    np.testing.assert_equal(theirs.state, timms.state)

    names = theirs.class_names
    assert (names[134], names[517]) == ("crane (134)", "crane (517)")
    assert align_with_model(named_set([1], ("agama",)), 1000, names).labels.tolist() == [42]
    with pytest.raises(rn50.InputError, match="several classes named crane"):
        align_with_model(named_set([1], ("crane",)), 1000, names)


@pytest.fixture(scope="module", params=["mxnet", "torch"])
def tuned(request, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned") / "run"
    options = {"engine": request.param, "dtype": "float32", "decoder": "pillow", "fused": False}
    summary = rn50.train(
        config="finetune",
        data_train=tiny / "train",
        image_shape=56,
        global_batch_size=6,
        num_epochs=3,
        seed=1,
        output_dir=folder,
        **options,
    )
    return folder, summary, options


@pytest.mark.slow
def test_finetuning_learns_from_a_few_images_and_eval_repeats_its_score(tuned, tiny):
    folder, summary, options = tuned
    assert summary == json.loads((folder / "summary.json").read_text())
    assert (summary["train_samples"], summary["eval_samples"], summary["division"]) == (
        18,
        3,
        "open",
    )
    again = rn50.evaluate(weights=folder, data_val=tiny / "train", val_split=0.2, **options)
    assert (again["top1"], again["eval_samples"]) == (summary["top1"], 3)

    start = load_weights(Path(TIMM)).state
    found = load_file(folder / "model.safetensors")
    moved = {name for name in start if not np.array_equal(found[name], start[name])}
    assert moved == {"fc.weight", "fc.bias"}
    assert rn50.evaluate(weights=folder, data_val=tiny / "val", **options)["top1"] > 0.6


@pytest.mark.slow
def test_predict_agrees_with_torchvision_and_with_eval(tuned, tmp_path, monkeypatch):
    folder, _, options = tuned
    monkeypatch.chdir(tmp_path)
    pictures = [picture(seed, 64, 64) for seed in range(6)]  # whose centre needs no resizing
    paths = [f"=val/{CLASSES[n // 2]}/{n}.png" for n in range(6)]
    for path, image in zip(paths, pictures, strict=True):
        write(Path(path), encode(image, "PNG"))
    found = rn50.predict("=val", weights=folder, csv="out.csv", batch_size=4, **options)[
        "predictions"
    ]

    model = torchvision_resnet50(safetensors.torch.load_file(folder / "model.safetensors"))
    pixels = (np.stack(pictures)[:, 4:60, 4:60] - np.float32(PIXEL_MEAN)) / np.float32(PIXEL_STD)
    expected = model(torch.tensor(pixels).permute(0, 3, 1, 2)).softmax(1).detach().numpy()
    assert [each["path"] for each in found] == paths
    for each, probabilities in zip(found, expected, strict=True):
        assert {top["class"]: top["probability"] for top in each["top"]} == pytest.approx(
            dict(zip(CLASSES, probabilities, strict=True)), abs=1e-4
        )
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert (rows[0]["path"], rows[0]["class_1"]) == (f"'{paths[0]}", found[0]["top"][0]["class"])

    score = rn50.evaluate(weights=folder, data_val="=val", missed="missed.csv", **options)
    is_right = (expected.argmax(axis=1) == np.arange(6) // 2).reshape(3, 2)
    assert score["recall"] == dict(zip(CLASSES, is_right.mean(axis=1), strict=True))
    missed = list(csv.DictReader(Path("missed.csv").read_text().splitlines()))
    assert [int(row["image"][-5]) for row in missed] == np.flatnonzero(~is_right).tolist()
    assert sum(each["count"] for each in score["confusions"]) == len(missed)


@pytest.mark.slow
def test_a_run_whose_model_was_deleted_gives_its_checkpoint(tuned, tmp_path):
    folder = shutil.copytree(tuned[0], tmp_path / "run")
    model = load_weights(folder)
    (folder / "model.safetensors").unlink()
    np.testing.assert_equal(vars(load_weights(folder)), vars(model))


def test_the_functions_raise(tmp_path):
    with pytest.raises(rn50.InputError, match="did you mean --lr"):
        rn50.train(config="demo", learning_rate=1)
    with pytest.raises(rn50.InputError, match=r"give hf:timm/resnet50\.a1_in1k"):
        rn50.predict(tmp_path, weights="timm/resnet50.a1_in1k")
