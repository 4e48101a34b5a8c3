"""NVIDIA's configs and command line, the presets, and the dry run."""

import json
import math
import os
import re
import statistics
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlperf_logging import rcp_checker

from common.cli import main
from common.engines.update_rule import weight_decay
from common.errors import InputError
from common.model.resnet import Network
from common.settings import presets
from common.settings.proven import nearest_preset
from tests.support import ROOT, folders, launch, parse, plan, small_run, write

SHARED = (
    "KVSTORE=horovod LRSCHED=pow2 LABELSMOOTHING=0.1 EVAL_PERIOD=4 DGXNGPU=8 DGXNNODES=1 MOM=0.9"
)
A100 = f"""{SHARED} OPTIMIZER=sgd BATCHSIZE=408 LR=6 WARMUP_EPOCHS=5 EVAL_OFFSET=0 WD=2.5e-05
LARSETA=0.0 NUMEPOCHS=42 NETWORK=resnet-v1b-stats-fl DALI_ROI_DECODE=1"""
H100 = f"""{SHARED} OPTIMIZER=sgdwfastlars BATCHSIZE=400 LR=11.0 WARMUP_EPOCHS=2 EVAL_OFFSET=2
WD=5.0e-05 LARSETA=0.001 NUMEPOCHS=37 NETWORK=resnet-v1b-mainloop-fl DALI_CACHE_SIZE=12288"""
# As NVIDIA's own logs give them.
A100_LOG = {
    "global_batch_size": 3264,
    "model_bn_span": 408,
    "opt_name": "sgd",
    "sgd_opt_base_learning_rate": 6.0,
    "sgd_opt_weight_decay": 2.5e-5,
    "sgd_opt_momentum": 0.9,
    "opt_learning_rate_warmup_epochs": 5,
    "sgd_opt_end_learning_rate": 1e-4,
}
H100_LOG = {
    "global_batch_size": 3200,
    "model_bn_span": 400,
    "opt_name": "lars",
    "lars_opt_base_learning_rate": 11.0,
    "lars_opt_weight_decay": 5e-5,
    "lars_opt_momentum": 0.9,
    "lars_opt_learning_rate_warmup_epochs": 2,
    "lars_epsilon": 0,
}
WHOLE_LINE = """--gpus 0,1,2,3,4,5,6,7 --batch-size 400 --kv-store horovod --lr 11.0 --mom 0.9
--lr-step-epochs pow2 --lars-eta 0.001 --label-smoothing 0.1 --wd 5.0e-05 --warmup-epochs 2
--eval-period 4 --eval-offset 2 --optimizer sgdwfastlarsv2 --network resnet-v1b-mainloop-fl
--num-layers 50 --num-epochs 37 --accuracy-threshold 0.759 --seed 1 --dtype float16
--disp-batches 20 --image-shape 4,224,224 --fuse-bn-relu 1 --fuse-bn-add-relu 1 --bn-group 1
--min-random-area 0.05 --max-random-area 1.0 --conv-algo 1 --force-tensor-core 1
--input-layout NHWC --conv-layout NHWC --batchnorm-layout NHWC --pooling-layout NHWC
--batchnorm-mom 0.9 --batchnorm-eps 1e-5 --data-train /data/train.rec
--data-train-idx /data/train.idx --data-val /data/val.rec --data-val-idx /data/val.idx
--dali-dont-use-mmap 1 --dali-hw-decoder-load 0.99 --dali-prefetch-queue 5
--dali-nvjpeg-memory-padding 256 --dali-threads 6 --dali-cache-size 12288 --dali-roi-decode 1
--use-dali --profile 0 --input-batch-multiplier 1 --dali-preallocate-width 5980
--dali-preallocate-height 6430 --dali-tmp-buffer-hint 355568328 --dali-decoder-buffer-hint 1315942
--dali-crop-buffer-hint 165581 --dali-normalize-buffer-hint 441549 --e2e-cuda-graphs 0
--use-nvshmem 0 --sustained_training_time 0 --num-examples 1281167 --num-val-examples 50000"""


def run_and_time(config, *flags, ending="", **options):
    variables = {name: value + ending for name, value in (x.split("=") for x in config.split())}
    command = [ROOT / "scripts/run_and_time.sh", "--json", *map(str, flags)]
    return subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, **options
    )


@pytest.mark.parametrize(
    ("config", "logged", "epochs", "evaluations", "steps", "preset"),
    [
        (A100, A100_LOG, 42, range(1, 42, 4), 393, "imagenet-8xa100-sgd"),
        (H100, H100_LOG, 37, range(3, 36, 4), 401, "imagenet-8xh100"),
    ],
    ids=["A100", "H100"],
)
def test_a_config_resolves_to_nvidias_log(config, logged, epochs, evaluations, steps, preset):
    done = run_and_time(config, "--dry-run")
    assert done.returncode == 0, done.stderr
    for found in (json.loads(done.stdout), plan(preset, 8)):
        assert {key: found["logged"][key] for key in logged} == logged
        assert found["evaluation_epochs"] == list(evaluations)
        assert (found["steps"], found["broken_rules"]) == (steps * epochs, [])


def test_the_h100_presets_are_nvidias_configs_in_full():
    sourced = json.loads(run_and_time(H100, "--dry-run").stdout)["settings"]
    for ranks in (8, 64, 2528, 3584):
        preset = plan(f"imagenet-{ranks}xh100", ranks)["settings"]
        assert all(preset[name] == sourced[name] for name in ("dtype", "wd_form", "bind"))


def test_a_crlf_config_keeps_its_batch_on_one_gpu_from_nvidias_own_folder(tmp_path):
    write(tmp_path / "common/__init__.py", "raise SystemExit('the wrong package')")
    done = run_and_time(H100 + " RANKS=1", "--dry-run", ending="\r", cwd=tmp_path)
    found = json.loads(done.stdout)
    assert (found["batch_size"], found["accumulate"], found["global_batch_size"]) == (400, 8, 3200)


@pytest.mark.parametrize("prefix", ["", "NF", "PG"])
def test_gpus_and_nodes_may_have_a_submitters_own_names(prefix):
    config = H100.replace("DGXNNODES=1", "DGXNNODES=2").replace("DGX", prefix) + " RANKS=1"
    assert json.loads(run_and_time(config, "--dry-run").stdout)["global_batch_size"] == 6400


@pytest.mark.parametrize(
    ("config", "ending", "remedy"),
    [
        ("MXNET_HOROVOD_NUM_GROUPS=20", "", "set -a; source"),
        (H100.replace("DGXNGPU=8", ""), "", "export DGXNGPU and DGXNNODES"),
        (H100.replace("DGXNGPU=8", ""), "\r", "Windows line ends"),
        (H100.replace("LRSCHED=pow2", ""), "\r", "Windows line ends"),
        (H100 + " NGPU=4", "", "DGXNGPU is 8 and NGPU is 4"),
    ],
    ids=range(5),
)
def test_half_a_config_is_refused_with_the_remedy(config, ending, remedy):
    done = run_and_time(config, "--dry-run", ending=ending)
    assert (done.returncode, remedy in done.stderr) == (2, True), done.stderr


def test_a_gpu_count_alone_picks_a_recipe():
    found = json.loads(run_and_time("DGXNNODES=2 DGXNGPU=8", "--dry-run", "--mom=0.8").stdout)
    assert (found["global_batch_size"], found["batch_size"]) == (3264, 204)
    assert (found["division"], found["broken_rules"]) == ("open", ["momentum 0.9"])


def test_the_whole_command_line_is_accepted():
    assert (
        "/data/train.rec does not exist"
        in launch("train.py", *WHOLE_LINE.split(), "--dry-run").stderr
    )
    without_data = re.sub(r"--data-\S+\s+\S+", "", WHOLE_LINE)
    done = launch("train.py", *without_data.split(), "--dry-run", "--json")
    found = json.loads(done.stdout)
    assert {key: found["logged"][key] for key in H100_LOG} == H100_LOG
    assert (found["division"], found["settings"]["wd_form"]) == ("closed", "nvidia")
    assert done.stderr.count("--fuse-bn-relu") == done.stderr.count("No effect") == 1


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("--num-layers=101", "only ResNet-50"),
        ("--batchnorm-eps=1e-3", "the rules fix"),
        ("--kv-store=device", "one process a GPU"),
        ("--bn-group=3", "do not divide"),
    ],
)
def test_other_mathematics_is_refused_with_the_reason(change, reason):
    done = launch("train.py", *WHOLE_LINE.split(), "--dry-run", change)
    assert (done.returncode, reason in done.stderr) == (2, True), done.stderr


@pytest.mark.slow
def test_a_dry_run_reads_the_data_that_is_there_and_writes_nothing(tiny, tmp_path):
    words = ["-m", "common", *small_run(tiny, tmp_path / "run"), "--dry-run", "--json"]
    assert json.loads(launch(*words).stdout)["steps_per_epoch"] == 3
    assert "holds 21 images, not the 20" in launch(*words, "--num-examples=20").stderr
    assert not list(tmp_path.iterdir())


def test_a_dry_run_refuses_what_training_refuses(tiny, tmp_path, capsys):
    one_class = folders(tmp_path / "val", *(f"red/{n}.jpg" for n in range(3)))
    for val in ([], [f"--data-val={tmp_path / 'mistyped'}"], [f"--data-val={one_class}"]):
        words = [
            "train",
            f"--data-train={tiny / 'train'}",
            *val,
            f"--output-dir={tmp_path / 'run'}",
        ]
        verdicts = []
        for mode in (["--dry-run"], ["--engine=mxnet"]):
            verdicts.append((main([*words, *mode]), capsys.readouterr().err))
        assert verdicts[0] == verdicts[1] and verdicts[0][0] == 2


def test_rcp_presets_are_the_official_points():
    file = Path(rcp_checker.__file__).with_name("training_4.0.0") / "rcps_resnet.json"
    for point in json.loads(file.read_text()).values():
        official = point["Hyperparams"]
        found = plan(f"rcp-{point['BS']}", point["BS"] // official["model_bn_span"])
        for name in (
            "base_learning_rate",
            "learning_rate_warmup_epochs",
            "momentum",
            "weight_decay",
        ):
            assert found["logged"][f"lars_opt_{name}"] == official[f"opt_{name}"]
        assert found["logged"]["model_bn_span"] == official["model_bn_span"]
        spans = (found["steps"], found["steps"] - found["warmup_steps"])
        assert (
            min(abs(span / official["opt_learning_rate_decay_steps"] - 1) for span in spans) < 0.05
        )
        assert found["evaluation_epochs"][-1] >= statistics.median(point["Epochs to converge"])
        assert found["broken_rules"] == []


@given(st.integers(1, 7) | st.integers(1, 512).map(lambda nodes: 8 * nodes))
def test_the_picked_recipe_keeps_the_rules_and_nearly_its_batch_on_any_nodes(gpus):
    choice = nearest_preset(gpus)
    found = plan(choice.name, gpus, f"--global-batch-size={choice.global_batch_size}")
    assert math.prod((gpus, found["batch_size"], found["accumulate"])) == found["global_batch_size"]
    proven = presets.read_config(choice.name)["global_batch_size"]
    assert found["global_batch_size"] == pytest.approx(proven, rel=0.04)
    assert (found["batch_size"] <= 424, found["broken_rules"]) == (True, [])


def test_nvidias_sizes_get_nvidias_recipes_and_others_the_shortest(capsys):
    for gpus, kind in ((8, "h100"), (64, "h100"), (768, "a100"), (1840, "a100"), (3584, "h100")):
        assert nearest_preset(gpus).name == f"imagenet-{gpus}x{kind}"
    assert (nearest_preset(48).epochs, nearest_preset(48).global_batch_size) == (37, 3264)

    assert main(["train", "--config=imagenet", "--dry-run", "--ranks=56"]) == 0
    said = capsys.readouterr().out
    assert "rounded to 3,192" in said and "56 rank(s) x 57 images" in said


def test_a_config_builds_on_its_base(tmp_path):
    write(tmp_path / "one.toml", 'base = "demo"\nbatch_size = 4')
    settings = parse("--config", write(tmp_path / "two.toml", 'base = "one.toml"\nlr = 3'))
    assert (settings.image_size, settings.batch_size, settings.lr) == (32, 4, 3)
    with pytest.raises(InputError, match="loop"):
        parse("--config", write(tmp_path / "one.toml", 'base = "two.toml"'))


@pytest.mark.parametrize(
    ("form", "optimizer", "count"),
    [("reference", "sgd", 54), ("nvidia", "lars", 55), ("nvidia", "sgd", 107)],
)
def test_which_tensors_decay(form, optimizer, count):
    settings = parse("--config=demo", "--wd-form", form, "--optimizer", optimizer)
    assert sum(weight_decay(settings, *item) > 0 for item in Network(9).parameters.items()) == count
