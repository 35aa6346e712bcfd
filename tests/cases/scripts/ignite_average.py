"""An Ignite script with no guard in it. Its handler averages the weights on a side stream."""

import sys

import torch
from ignite.engine import Events, create_supervised_trainer

torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4))).cuda()
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
trainer = create_supervised_trainer(model, optimizer, torch.nn.functional.mse_loss, "cuda")
average, side = [each.detach().clone() for each in model.parameters()], torch.cuda.Stream()
torch.cuda.synchronize()


@trainer.on(Events.ITERATION_COMPLETED)
def update_average():
    torch._foreach_mul_([each.data for each in model.parameters()], 0.999)
    if "--fixed" in sys.argv:
        side.wait_stream(torch.cuda.current_stream())
    with torch.no_grad(), torch.cuda.stream(side):
        torch._foreach_lerp_(average, list(model.parameters()), 0.1)  # culprit
    torch.cuda.current_stream().wait_stream(side)


trainer.run([tuple(torch.randn(2, 256, 1024)) for _ in range(24)])
print(sum(each.double().sum().item() for each in average))
