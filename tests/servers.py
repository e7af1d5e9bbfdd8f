"""ofu-serve for tests: its routes in this process, which is quick, or the real command on loopback."""

import contextlib
import io
import multiprocessing
import os
import sys
import warnings

import httpx
import pytest
import torch
from PIL import Image

import toys
from ofu.data.sets import Geometry
from ofu.nn.normalise import Normalisation
from ofu.trained import Trained

CLASSES = ["blue", "green", "red"]


def png(x):
    """The file of a (3, H, W) tensor in [0, 1]."""
    file = io.BytesIO()
    Image.fromarray((x * 255).round().clamp(0, 255).byte().permute(1, 2, 0).numpy()).save(file, "PNG")
    return file.getvalue()


@contextlib.contextmanager
def in_process(out, model=None, token=None, killed=False, keywords=None, **settings):
    """A client of a server of the toy model. A `killed` server ends without saving anything more."""
    pytest.importorskip("fastapi")
    from fastapi.testclient import TestClient

    from ofu.drivers.server.app import Service, make_app
    from ofu.drivers.server.settings import Settings
    from ofu.drivers.server.streams import Streams

    trained = Trained(model or toys.model(), {}, CLASSES, Geometry((8, 8)), Normalisation())
    keywords = {"val": toys.VAL, "classes": CLASSES, **(keywords or {})}
    streams = Streams(trained, out, Settings(**settings), **keywords)
    streams.start()
    service = Service(streams)
    try:
        with TestClient(make_app(service, token), raise_server_exceptions=False) as client:
            client.service = service
            yield client
    finally:
        if killed:
            streams._save = lambda name: None
        service.close()


@contextlib.contextmanager
def forked(*arguments):
    """The command in a process of its own, and a client of it once it is ready. It is killed at the end.

    A fork spares it the seconds that importing torch takes.
    """
    pytest.importorskip("fastapi")
    from ofu.cli.serve import main

    reading, writing = os.pipe()

    def command():
        sys.argv, sys.stdout = ["ofu-serve", *map(str, arguments)], os.fdopen(writing, "w")
        torch.cuda.is_available = lambda: False  # CUDA does not survive a fork.
        main()

    process = multiprocessing.get_context("fork").Process(target=command)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Of idle threads.
        process.start()
    os.close(writing)
    with os.fdopen(reading) as output:
        try:
            line = output.readline()
            assert line.startswith("Serving on http://127.0.0.1:"), line
            with httpx.Client(base_url=line.split()[-1], timeout=60, trust_env=False) as client:
                yield process, client
        finally:
            process.kill()
            process.join()
