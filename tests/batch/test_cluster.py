"""A real Dask cluster on this machine's loopback address."""

import threading

import psutil
import pytest
from support.commands import cmdnet
from support.slides import tissue, write_slide

from napari_cmdnet import open_result, score, segment

distributed = pytest.importorskip("distributed")


def test_a_batch_survives_a_worker_that_is_killed_midway(capsys, tmp_path):
    slides = tmp_path / "slides"
    slides.mkdir()
    out = tmp_path / "out"
    pixels = tissue(2, 6)
    write_slide(slides / "large.ome.tif", pixels)
    write_slide(slides / "small.ome.tif", tissue(1, 1))
    (slides / "broken.svs").write_bytes(b"no slide")
    killed = []
    ended = threading.Event()

    def kill_the_busy_worker(process_ids):
        log = out / "large.ome.zarr.partial/tiles.log"
        while not log.exists() and not ended.wait(0.01):
            pass
        for worker in map(psutil.Process, process_ids):
            if any("large.ome.tif" in file.path for file in worker.open_files()):
                worker.kill()
                killed.append(worker.pid)

    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        local_directory=str(tmp_path),
    ) as cluster:
        process_ids = [nanny.pid for nanny in cluster.workers.values()]
        killer = threading.Thread(target=kill_the_busy_worker, args=(process_ids,))
        killer.start()
        arguments = ("--out", out, "--tile-size", 512, "--scheduler", cluster.scheduler_address)
        status, printed, errors = cmdnet(capsys, "segment", slides, *arguments)
        ended.set()
        killer.join()

    assert len(killed) == 1
    assert status == 1
    assert "2 done, 0 skipped, 1 failed" in printed
    assert "broken.svs" in errors
    expected = segment(pixels, pixel_size=1.24).labels
    labels = open_result(out / "large.ome.zarr").labels
    assert score(labels, expected, hausdorff=False).dice >= 0.998
