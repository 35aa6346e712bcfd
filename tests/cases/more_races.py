"""Races in the backward pass and in compiled code, and two races in one step."""

import torch

from tests.cases.races import SideCase


class _ScaleOnSideStream(torch.autograd.Function):
    @staticmethod
    def forward(ctx, features, case):
        ctx.case = case
        return features.clone()

    @staticmethod
    def backward(ctx, gradient):
        main, side = torch.cuda.current_stream(), ctx.case.side
        side.wait_stream(main)
        with torch.cuda.stream(side):
            scaled = gradient * 0.5
        gradient.record_stream(side)
        if ctx.case.fixed:
            main.wait_stream(side)
        return scaled, None


class RaceInBackward(SideCase):
    """What overtakes is autograd's own launch, which has no Python frame."""

    def forward(self, batch):
        inputs, labels = batch
        features = self.trunk(inputs)  # overtook  # culprit
        return self.loss(_ScaleOnSideStream.apply(features, self), labels)


class RaceIntoCompiledCode(SideCase):
    def build(self):
        super().build()
        self.mix = torch.compile(lambda features, target: (features + target).tanh())

    def forward(self, batch):
        inputs, labels = batch
        main = torch.cuda.current_stream()
        self.side.wait_stream(main)
        with torch.cuda.stream(self.side):
            target = inputs @ self.teacher  # late  # culprit
        features = self.trunk(inputs)
        if self.fixed:
            main.wait_stream(self.side)
        return self.loss(self.mix(features, target), labels)  # overtook  # culprit


class ReadFromSideStreamTooEarly(SideCase):
    """Holding either stream shows it. Only the copy is to blame."""

    kind = "early-host-read"

    def forward(self, batch):
        inputs, labels = batch
        features = self.trunk(inputs)
        spread = features.detach().std()
        self.side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.side):
            on_host = spread.to("cpu", non_blocking=True)  # copied  # culprit
        if self.fixed:
            self.side.synchronize()
        self.spread = float(on_host)  # read  # culprit
        torch.cuda.current_stream().wait_stream(self.side)
        return self.loss(features, labels)


class TwoRaces(SideCase):
    def build(self):
        super().build()
        self.other = torch.cuda.Stream()

    def forward(self, batch):
        inputs, labels = batch
        main = torch.cuda.current_stream()
        self.side.wait_stream(main)
        self.other.wait_stream(main)
        with torch.cuda.stream(self.side):
            first = inputs @ self.teacher  # late  # culprit
        with torch.cuda.stream(self.other):
            second = inputs.tanh()  # late  # culprit
        features = self.trunk(inputs) + first  # overtook  # culprit
        return self.loss(features + second, labels)  # overtook  # culprit


class SyncHidesMissingJoin(SideCase):
    """Correct either way. Unless it is `fixed`, only the sync makes it so."""

    kind = None

    def pause(self, target):
        torch.cuda.synchronize()

    def forward(self, batch):
        inputs, labels = batch
        main = torch.cuda.current_stream()
        self.side.wait_stream(main)
        with torch.cuda.stream(self.side):
            target = inputs @ self.teacher  # late  # culprit
        features = self.trunk(inputs)
        if self.fixed:
            main.wait_stream(self.side)
        self.pause(target)
        gap = features - target  # overtook  # culprit
        return self.loss(features, labels) + gap.square().mean()


class ItemHidesMissingJoin(SyncHidesMissingJoin):
    def pause(self, target):
        with torch.cuda.stream(self.side):
            self.largest = target.max().item()


CASES = [RaceInBackward, RaceIntoCompiledCode, ReadFromSideStreamTooEarly]
