"""Trains `GatedSelfAttention` in a small model, which learns to close the heads it can spare."""

import torch
from torch import Tensor, nn

from advmask_kernels import GatedSelfAttention

SYMBOLS, LONGEST, WIDTH, HEADS = 16, 12, 64, 8


class Tagger(nn.Module):
    """Says of each symbol whether it is the largest in its sequence."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(SYMBOLS, WIDTH)
        self.attention = GatedSelfAttention(WIDTH, HEADS)
        self.gates = nn.Parameter(torch.ones(HEADS))
        self.judge = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1))

    def forward(self, symbols: Tensor, real: Tensor) -> Tensor:
        x = self.embed(symbols)
        return self.judge(x + self.attention(x, self.gates, key_mask=real))[..., 0]


def batch(size: int) -> tuple[Tensor, Tensor, Tensor]:
    symbols = torch.randint(SYMBOLS, (size, LONGEST))
    real = torch.arange(LONGEST) < torch.randint(2, LONGEST + 1, (size, 1))
    largest = symbols == (symbols * real).amax(1, keepdim=True)
    return symbols, real, largest


def main() -> None:
    torch.manual_seed(0)
    model = Tagger()
    adam = torch.optim.Adam(model.parameters(), lr=5e-3)
    for _ in range(600):
        symbols, real, largest = batch(32)
        logits = model(symbols, real)
        loss = nn.functional.binary_cross_entropy_with_logits(logits[real], largest[real].float())
        adam.zero_grad()
        (loss + 0.03 * model.gates.sum()).backward()
        adam.step()
        model.gates.detach().clamp_(0, 1)  # a gate at 0 keeps its gradient, so it can open again

    symbols, real, largest = batch(1000)
    with torch.inference_mode():  # where the kernel skips closed heads
        accuracy = ((model(symbols, real) > 0) == largest)[real].float().mean()
    print(f"Accuracy {accuracy:.1%}, with {model.gates.count_nonzero()} of {HEADS} heads open")
    assert accuracy > 0.98 and not model.gates.all()


if __name__ == "__main__":
    main()
