"""Time a part of training alone. `input` is reading, decoding and augmenting, with no model."""

from argparse import Namespace

from .. import hardware
from ..cluster import Cluster
from ..config import BenchInputSettings
from ..data.loader import make_decoder
from ..data.sampler import Sampler
from ..data.sources import open_dataset
from ..data.throughput import images_per_second
from ..errors import Exit
from ..flags import Parser, resolve
from ..terminal import Terminal

_HOST_TIME_SHARE = 0.25


def add_arguments(parser: Parser) -> None:
    parser.add_argument("part", choices=["input"])
    parser.add_settings(BenchInputSettings, presets=True)


def run(arguments: Namespace, cluster: Cluster, terminal: Terminal) -> int:
    cores = hardware.core_share(cluster)
    with cluster.agreement():
        settings = resolve(BenchInputSettings, arguments)
        batch_size = settings.rank_batch_size(cluster.size)
        gpu = hardware.gpu_index(settings.device, hardware.visible_gpus(), cluster)
    data = cluster.from_root(lambda: open_dataset(settings.training_data))
    with cluster.agreement():
        decoder = make_decoder(settings, batch_size, cores, gpu)
    for note in data.notes:
        terminal.say(note)
    sampler = Sampler(len(data), batch_size, cluster.rank, cluster.size)
    rates = []
    for stage, share in ((decoder.decode, 1), (decoder.hand_over, _HOST_TIME_SHARE)):
        with cluster.agreement():
            depth, seconds = settings.dali_prefetch_queue, settings.seconds * share
            rate = images_per_second(data, sampler, stage, depth, settings.crop_areas, seconds)
        # Ranks train in step, so the slowest sets the pace.
        rates.append(min(cluster.gather(rate)) * cluster.size)
    threads = settings.dali_threads or cores
    terminal.result(
        {
            "images_per_second": rates[0],
            "host_images_per_second": rates[1],
            "decoder": decoder.description,
            "ranks": cluster.size,
            "threads": threads,
        },
        f"{rates[0]:,.0f} images/s at {settings.image_size} px by {decoder.description}, "
        f"{cluster.size} rank(s) of {threads} thread(s); the host alone: {rates[1]:,.0f} images/s",
    )
    return Exit.DONE
