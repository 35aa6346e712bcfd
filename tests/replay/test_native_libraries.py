"""Jobs that use real native libraries end as they do unguarded. The guard knows none of them."""

import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

import syncguard
from syncguard.state import policy
from tests.replay.test_native_code import suggested
from tests.variants import each

STEPS = 4


# Each returns a step, and a way to read what it has done besides leaving files.
def bitarray(library):
    seen = library.bitarray(STEPS)

    def step(index):
        seen[index] ^= 1

    return step, seen.to01


def pyroaring(library):
    seen = library.BitMap()
    return lambda _: seen.add(len(seen)), seen.to_array


def lru(library):
    features = library.LRU(3)

    def step(_):
        features[max(features.keys(), default=0) + 1] = 1

    return step, features.keys


def rocksdict(library):
    folder = tempfile.mkdtemp(dir="..")

    def step(_):
        with library.Rdict(folder) as rows:
            rows["count"] = rows.get("count", 0) + 1

    return step, lambda: library.Rdict(folder)["count"]


def faiss(library):
    index = library.IndexFlatL2(4)
    return lambda _: index.add(torch.ones(2, 4).numpy()), lambda: index.ntotal


def mujoco(library):
    ball = "<mujoco><worldbody><body><freejoint/><geom size='1'/></body></worldbody></mujoco>"
    model = library.MjModel.from_xml_string(ball)
    data = library.MjData(model)
    return lambda _: library.mj_step(model, data), data.qpos.tolist


def pymunk(library):
    space, body = library.Space(), library.Body(1, 1)
    space.gravity = (0, -10)
    space.add(body)
    return lambda _: space.step(0.1), lambda: tuple(body.position)


def cv2(library):
    library.setRNGSeed(0)

    def step(index):
        noise = library.randu(np.zeros((4, 4), np.uint8), 0, 255)
        library.imwrite(f"{len(os.listdir())}.png", noise)

    return step, list


def polars(library):
    rows = library.DataFrame({"loss": [0.0]})
    return lambda _: rows.extend(library.DataFrame({"loss": [1.0]})), lambda: rows.height


def lxml(_):
    from lxml import etree

    boxes = etree.Element("boxes")
    return lambda index: etree.SubElement(boxes, "box"), lambda: etree.tostring(boxes)


def msgpack(library):
    packer = library.Packer(autoreset=False)
    return lambda index: packer.pack(index), packer.bytes


def numba(library):
    weights = library.typed.List([1.0])
    library.njit(lambda: np.random.seed(0))()
    draw = library.njit(lambda: np.random.random())
    return lambda _: weights.append(weights[0] + draw()), lambda: list(weights)


JOBS = [bitarray, pyroaring, lru, rocksdict, faiss, mujoco, pymunk, cv2, polars, lxml, msgpack]


def outcome(job, guard, monkeypatch):
    with monkeypatch.context() as patches:
        patches.chdir(tempfile.mkdtemp(dir="."))
        step, read = job(pytest.importorskip(job.__name__))
        step = guard.wrap(step) if guard else step
        for index in range(STEPS):
            step(index)
        return read(), {path.name: path.read_bytes() for path in Path().iterdir()}


@each("job", [*JOBS, numba], quick=JOBS[:3])
def test_job_ends_as_it_does_unguarded_and_one_exclude_has_it_replayed(job, monkeypatch, capsys):
    assert job is numba or policy.rule_for(job.__name__) is None
    options = {"every_n_steps": 1, "dirpath": Path("guard").absolute()}
    with syncguard.Guard(**options) as guard:
        assert outcome(job, guard, monkeypatch) == outcome(job, None, monkeypatch)
    assert not guard.report._coverage.stood_down
    assert guard.report.checks == 0
    with syncguard.Guard(**options, exclude=suggested(capsys)) as guard:
        outcome(job, guard, monkeypatch)
    assert guard.report.checks == STEPS, guard.report.skipped


@pytest.mark.full
def test_cython_module_under_a_bare_name_counts_as_its_librarys():
    ndimage = pytest.importorskip("scipy.ndimage")
    report = syncguard.check(lambda mask: ndimage.label(mask.numpy())[0], torch.eye(4))
    assert report.checks == 1, report.skipped
