"""Spread a batch over a Dask cluster, a file at a time to each worker.

Workers read and write through a shared file system. If one dies, Dask gives its file to another,
which resumes from the tiles that are already stored.
"""

import threading
from collections.abc import Iterator

from napari_cmdnet.batch.plan import Item, Request
from napari_cmdnet.batch.run import Outcome, process
from napari_cmdnet.core.errors import InputError
from napari_cmdnet.core.progress import Monitor, core_count

_CONNECT_SECONDS = 10
# A file already takes a worker's whole GPU, however many threads the worker was given.
_one_at_a_time = threading.Lock()


def run_on_cluster(
    items: list[Item], request: Request, monitor: Monitor, address: str
) -> Iterator[Outcome]:
    """Send the items to the Dask scheduler at `address`, and yield their outcomes as they come."""
    try:
        import distributed
    except ImportError:
        raise InputError("A cluster needs the 'cluster' extra: pip install '.[cluster]'.") from None
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {address}: {error}") from None
    with client:
        # Largest first, so that the batch does not end with one worker on one huge slide.
        pending = {
            client.submit(_process_on_worker, item, request, pure=False, priority=item.share): item
            for item in items
        }
        done = 0.0
        for future in distributed.as_completed(pending, loop=client.loop):
            monitor.check()
            item = pending[future]
            try:
                outcome: Outcome = future.result()
            except Exception as error:
                outcome = Outcome(item.path, "failed", f"The cluster lost this file: {error}")
            done += item.share
            monitor.progress(done)
            yield outcome


def _process_on_worker(item: Item, request: Request) -> Outcome:
    import torch
    from distributed import get_client, get_worker
    from distributed.comm import get_address_host

    with _one_at_a_time:
        # Dask holds each worker to one OpenMP thread. Give it its share of the machine instead.
        hosts = [get_address_host(address) for address in get_client().nthreads()]
        workers_here = hosts.count(get_address_host(get_worker().address))
        torch.set_num_threads(max(core_count() // max(workers_here, 1), 1))
        return process(item, request)
