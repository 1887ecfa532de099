"""Batches, and the two painters that make their pixels."""

import dataclasses

import numpy as np
import pytest
from PIL import Image

import detection
from detection.batches import decoding
from detection.batches.augment import Augmentation
from detection.batches.painters import painter_for
from detection.batches.placement import plain_plan
from minidl.distributed import World

from helpers import host


@pytest.fixture
def data(shapes):
    return detection.read_dataset(shapes)


def small_network(data):
    return detection.Network(detection.built_in("yolov1-small", data.names, (64, 64)))


@pytest.mark.parametrize(("batch", "processes", "lengths"), [(16, 1, [12]), (5, 1, [4, 4, 4]), (1, 5, [1] * 12)])
def test_each_image_is_in_one_batch_of_an_epoch(data, batch, processes, lengths):
    batches = []
    for rank in range(processes):
        world = World()
        world.rank = rank
        world.size = processes
        loader = detection.Loader(data, small_network(data), batch, world=world)
        batches += [batch for batch in loader.epoch(0) if batch.weight]
    assert [len(batch.images) for batch in batches] == lengths
    assert {image.tobytes() for batch in batches for image in batch.images} == {one.load().tobytes() for one in data}


def test_batches_depend_on_seed_and_epoch_but_not_on_the_cache(data):
    def pixels(seed, epoch, cache_bytes=1 << 30):
        loader = detection.Loader(data, small_network(data), 4, augmentation=Augmentation(), seed=seed)
        loader.decoded_side = 32
        loader.cache_bytes_left = cache_bytes
        return b"".join(batch.images.tobytes() for batch in loader.epoch(epoch))

    assert pixels(0, 0) == pixels(0, 0, cache_bytes=0)
    assert len({pixels(0, 0), pixels(1, 0), pixels(0, 1)}) == 3


def test_a_model_that_must_not_see_mirror_images_gets_none(data):
    only_flip = Augmentation(mosaic=0, scale=1, shift=0, flip=1, hue=0, saturation=1, brightness=1)
    originals = {one.load().tobytes() for one in data}
    for flip in (True, False):
        network = detection.Network(dataclasses.replace(small_network(data).architecture, flip=flip))
        (batch,) = detection.Loader(data, network, 12, augmentation=only_flip).epoch(0)
        assert {(image[:, ::-1] if flip else image).tobytes() for image in batch.images} == originals


@pytest.mark.parametrize("cache_bytes", [0, 1 << 30])
def test_the_gpu_paints_what_pillow_paints(gpu, data, cache_bytes, monkeypatch):
    monkeypatch.setattr(decoding, "WORTH_A_PROCESS", 5)
    runs = []
    for device in ("cpu", gpu):
        loader = detection.Loader(data, small_network(data).to(device), 5, augmentation=Augmentation(mosaic=0.5))
        loader.cache_bytes_left = cache_bytes
        loader.sizes = [(32, 48), (112, 64)]
        runs.append([host(batch.images) for batch in loader.epochs(2)])
    assert len(loader.cache) == (12 if cache_bytes else 0)
    for wanted, found in zip(*runs, strict=True):
        assert np.abs(found - wanted).max() <= 4
        assert np.abs(found - wanted).mean() < 0.5


@pytest.mark.parametrize("resize", ["letterbox", "stretch"])
def test_the_gpu_resizes_for_prediction_as_pillow_does(gpu, data, resize):
    photo = data[0].load()
    sources = [photo[:, :40], photo[..., 0], Image.fromarray(photo).resize((200, 90)), data[1].path]
    painted = []
    for device in ("cpu", gpu):
        painter = painter_for(device)
        images = [painter.read(source, 128) for source in sources]
        plan = plain_plan(np.arange(4), np.array([image.size for image in images]), (64, 64), resize)
        painted.append(host(painter.paint(plan, images)))
    assert np.abs(painted[0] - painted[1]).max() <= 1
