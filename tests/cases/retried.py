"""Crashes that only a retry explains. Its process starts sooner if it need not import a test."""

import torch

from syncguard.cuda import driver
from tests.cases import crashes, races


def delay(seconds):
    driver.delay(torch.cuda.current_stream().cuda_stream, seconds)


class RaceKills(races.RaceFeedsAnIndex):
    def forward(self, batch):
        with torch.cuda.stream(self.side):
            delay(0.1)
        return super().forward(batch)


class CustomKernel(crashes.Crash):
    """An illegal access, in a kernel that torch knows nothing of."""

    bad_label = 1 << 40

    def forward(self, batch):
        import cupy

        inputs, labels = batch
        source = (
            'extern "C" __global__ void poke(float* x, long long* i) { x[i[threadIdx.x]] = 0; }'
        )
        pointers = (inputs.data_ptr(), labels.data_ptr())
        cupy.RawKernel(source, "poke")((1,), (32,), pointers)  # culprit
        return self.loss(self.trunk(inputs), labels % 16)
