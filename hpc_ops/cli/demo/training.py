"""The demo's data and its training loop, which every rival shares."""

from collections.abc import Callable, Sequence
from itertools import cycle

import torch
from torch import Tensor

from hpc_ops.cli.demo.transformer import Size

Batch = tuple[Tensor, Tensor]

_SUCCESSORS = 4
_LEARNING_RATE = 5e-4


def make_batches(size: Size, count: int, device: str) -> list[Batch]:
    """Text in which each token has a few fixed successors, so that there is something to learn."""
    generator = torch.Generator().manual_seed(0)
    rows = count * size.batch
    successors = torch.randint(size.vocabulary, (size.vocabulary, _SUCCESSORS), generator=generator)
    columns = [torch.randint(size.vocabulary, (rows,), generator=generator)]
    for choice in torch.randint(_SUCCESSORS, (size.length, rows), generator=generator):
        columns.append(successors[columns[-1], choice])
    text = torch.stack(columns, dim=1).to(device)
    return [(t[:, :-1].contiguous(), t[:, 1:].contiguous()) for t in text.split(size.batch)]


class Trainer:
    """A model with its optimizer, going round the batches."""

    def __init__(
        self, model: torch.nn.Module, batches: Sequence[Batch], backend: str | None = None
    ) -> None:
        self.parameters = list(model.parameters())
        self.optimizer = torch.optim.AdamW(self.parameters, _LEARNING_RATE, fused=True)
        self.loss: Callable[..., Tensor] = model
        if backend:
            self.loss = torch.compile(model, fullgraph=True, dynamic=False, backend=backend)
        self.batches = cycle(batches)

    def step(self) -> Tensor:
        """One whole training step. Its gradients stay in place until the next."""
        self.optimizer.zero_grad()
        loss = self.loss(*next(self.batches))
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def gradient(self) -> Tensor:
        """The last step's gradients, as one fp32 vector."""
        return torch.cat([p.grad.flatten() for p in self.parameters if p.grad is not None]).float()
