"""A loop with no step function and no guard. Its teacher runs on a side stream."""

import sys

import torch

torch.manual_seed(0)
student, teacher = (torch.nn.Linear(1024, 1024).cuda() for _ in range(2))
side, main = torch.cuda.Stream(), torch.cuda.current_stream()
optimizer = None if "--no-optimizer" in sys.argv else torch.optim.SGD(student.parameters(), 0.1)
batches = torch.randn(24, 256, 1024)
if "--loader" in sys.argv:
    batches = torch.utils.data.DataLoader(batches, None)

for batch in batches:
    batch = batch.cuda()
    side.wait_stream(main)
    with torch.no_grad(), torch.cuda.stream(side):
        target = teacher(batch).tanh()  # culprit
    if "--fixed" in sys.argv:
        main.wait_stream(side)
    loss = (student(batch) - target).square().mean()  # culprit
    main.wait_stream(side)
    if optimizer:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
print(loss.item())
