"""Images that are decoded once and cropped on the device."""

from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from common.data.pipeline.loader import Loader
from common.data.pipeline.pillow_decoder import PillowDecoder
from common.data.pipeline.stored import StoredLoader
from common.distributed.cluster import Cluster
from common.distributed.gpus import Gpu
from common.engines.torch.image_store import TorchImageStore
from common.errors import InputError
from common.mlperf.rules import DataProfile, Division
from common.training import inputs
from tests.support import encode, load, picture, schedule_of, write_with_mxnet


def both_ways(tmp_path, pictures, stored_size, size, fused=False, steps_done=0):
    """Batches from the store and from the decoder, and how many the store had decoded."""
    records = [(float(n % 3), encode(image, "PNG")) for n, image in enumerate(pictures)]
    data = load(write_with_mxnet(tmp_path / "data.rec", records))
    flags = "--batch-size=4", "--num-epochs=3", f"--image-shape={size}"
    schedule = schedule_of(*flags, samples=len(data))
    decoder = PillowDecoder(size, 1)
    decoded = []

    def submit(batch):
        decoded.append(batch)
        return decoder.submit(batch)

    store = TorchImageStore(len(data), stored_size, torch.device("cpu"), fused)
    members = np.arange(len(data))
    areas = (0.05, 1)
    stored = StoredLoader(data, schedule.plans(0, steps_done), submit, 2, store, members, areas)
    streamed = Loader(data, schedule.plans(0, steps_done), decoder.submit, 2, areas)
    with closing(stored), closing(streamed):
        pairs = [(store.read(a.images), a, b) for a, b in zip(stored, streamed, strict=True)]
    for _, ours, theirs in pairs:
        np.testing.assert_equal((ours.labels, ours.boxes), (theirs.labels, theirs.boxes))
    from_store = np.int16([pixels for pixels, _, _ in pairs])
    return from_store, np.int16([theirs.images for _, _, theirs in pairs]), len(decoded)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("size", [16, 48])
def test_a_full_size_copy_gives_pillows_crops_even_of_noise(tmp_path, fused, size):
    noise = np.random.default_rng(0).integers(0, 256, (4, 40, 40, 3), np.uint8)
    stored, streamed, _ = both_ways(tmp_path, list(map(Image.fromarray, noise)), 40, size, fused)
    assert np.abs(stored - streamed).max() <= 1


@pytest.mark.parametrize(("steps_done", "decodings"), [(0, 3), (5, 4)])
def test_pictures_of_any_shape_are_decoded_in_one_epoch_only(tmp_path, steps_done, decodings):
    pictures = [picture(n, 60 + 17 * n, 200 - 13 * n) for n in range(10)]
    stored, streamed, decoded = both_ways(tmp_path, pictures, 64, 32, steps_done=steps_done)
    assert np.abs(stored - streamed).mean(axis=(2, 3, 4)).max() < 1.5
    assert decoded == decodings


def test_crops_of_a_smaller_copy_keep_the_decoders_contrast(tmp_path):
    noise = np.random.default_rng(0).integers(64, 192, (8, 150, 200, 3), np.uint8)
    stored, streamed, _ = both_ways(tmp_path, list(map(Image.fromarray, noise)), 64, 16)
    assert stored.std() == pytest.approx(streamed.std(), rel=0.05)


def chosen(monkeypatch, preset, gpus, gigabytes, *flags):
    schedule = schedule_of(f"--config={preset}", *flags, samples=1_281_167, ranks=gpus)
    cluster = Cluster()
    cluster.size = gpus
    gpu = Gpu("H100", (9, 0), memory_bytes=gigabytes * 10**9)
    placement = SimpleNamespace(engine="torch")
    context = SimpleNamespace(
        cluster=cluster, gpu=gpu, batching=schedule.batching, placement=placement
    )
    monkeypatch.setattr(inputs.images, "sample_sizes", lambda data: [(375, 500)])

    profile = DataProfile(1_281_167, 50_000, 1000)
    division = Division.decide(schedule.settings, schedule.global_batch_size, profile)
    data = SimpleNamespace(train=range(1_281_167), val=range(50_000))
    return inputs.Inputs.choose(context, data, schedule, division)


def test_an_eighth_of_imagenet_is_stored_only_in_an_open_run_with_room(monkeypatch):
    found = chosen(monkeypatch, "imagenet-fast", 8, 80)
    assert (found.stored_size, found.share.count, "32.4 GB" in found.note) == (256, 8, True)
    assert chosen(monkeypatch, "imagenet-8xh100", 8, 80).stored_size is None
    assert "it has room for 4.63 GB" in chosen(monkeypatch, "imagenet-fast", 8, 24).note
    with pytest.raises(InputError, match="--store-images cannot be followed"):
        chosen(monkeypatch, "imagenet-fast", 8, 24, "--store-images")
