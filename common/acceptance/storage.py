"""Each host's cold reads through training's own reader, against what its devices eat."""

import numpy as np

from ..data.pipeline.batches import EncodedBatch
from ..data.pipeline.decoding import Pending
from ..data.pipeline.sampler import Sampler
from ..data.pipeline.throughput import images_per_second
from .devices import TOLERANCE
from .judging import fixed, time_until_clear
from .results import Result
from .scaling import rates_alone
from .session import Session

_FRACTION = 0.04  # of the whole time, for one timing
_ROUNDS = 5


def check_storage(session: Session) -> Result:
    """Collective."""
    if session.data is None:
        return Result.not_run("storage", "no --data-train was given")

    cluster = session.cluster
    with cluster.sync_errors():
        data = session.data.cold(drops_files=cluster.local_rank == 0)
    sampler = Sampler(len(data), session.context.batching.batch_size, cluster.rank, cluster.size)
    seconds = session.seconds(_FRACTION) / _ROUNDS
    depth = session.settings.dali_prefetch_queue
    image_bytes: list[float] = []

    def weigh(batch: EncodedBatch) -> Pending:
        image_bytes.append(sum(map(len, batch.images)) / len(batch.images))
        return lambda: None

    def sum_by_host(values: np.ndarray) -> np.ndarray:
        sums = np.zeros((len(cluster.hosts), *values.shape[1:]))
        np.add.at(sums, cluster.host_indices[: len(values)], values)
        return sums

    def measure() -> np.ndarray:
        rates = np.zeros(_ROUNDS)
        for index in range(_ROUNDS):
            with cluster.sync_errors():  # a server may have cached what the last round read
                seed = len(image_bytes)
                rates[index] = images_per_second(data, sampler, weigh, depth, (1, 1), seconds, seed)
        return sum_by_host(cluster.gather_array(rates))

    eaten = sum_by_host(rates_alone(session))
    standard = fixed("what its devices eat", eaten, TOLERANCE)
    rates, judgements = time_until_clear(measure, [standard], cluster)

    result = Result("storage")
    megabytes = rates * np.mean(image_bytes) / 1e6
    for judgement in judgements:
        result.figures = {
            "hosts": cluster.hosts,
            "images_per_second": rates.tolist(),
            "megabytes_per_second": megabytes.tolist(),
            "eaten_images_per_second": eaten.tolist(),
        }
        result.summary = (
            f"the slowest host reads {megabytes.min():,.0f} MB/s or {rates.min():,.0f} images/s "
            f"cold, and its devices eat {eaten[rates.argmin()]:,.0f}"
        )
        result.doubts += judgement.doubt("the cold reading", "host(s)")
        for host in judgement.slow:
            result.name_host(
                cluster.hosts[host],
                f"it reads {rates[host]:,.0f} images/s ({megabytes[host]:,.1f} MB/s) from "
                f"{data.path} cold, {judgement.shortfall(host)}, so every epoch that the page "
                "cache does not serve will wait; put the data on a local NVMe disk, packed by "
                "rn50 prepare",
            )
    return result
