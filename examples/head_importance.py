"""Ranks a stock model's heads by their gate gradients, then closes the best and the worst third."""

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import advmask

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
REVIEWS = {
    "a warm , witty film that earns every one of its tears .": 1,
    "the plot is a tired mess and the jokes fall flat .": 0,
    "never as dull as its title suggests .": 1,
    "it looks expensive , but the story is hopeless .": 0,
    "slow at first , and worth the wait .": 1,
    "the sequel wastes a fine director .": 0,
}


def main() -> None:
    model = AutoModelForSequenceClassification.from_pretrained(NAME).requires_grad_(False)
    inputs = AutoTokenizer.from_pretrained(NAME)(list(REVIEWS), padding=True, return_tensors="pt")
    inputs["labels"] = torch.tensor(list(REVIEWS.values()))

    with advmask.GatedModel(model) as gated:
        layers, heads = gated.num_layers, gated.num_heads
        gates = torch.ones(len(REVIEWS), layers, heads, requires_grad=True)
        loss = gated(**inputs, gates=gates).loss
        # One backward pass gives every review's own gradient, so their signs cannot cancel.
        importance = torch.autograd.grad(loss, gates)[0].abs().mean(0)
        ranks = importance.flatten().argsort(descending=True).argsort().view(layers, heads)
        print("The top (layer, head) pairs:", (ranks < 5).nonzero().tolist())

        third = layers * heads // 3
        without_worst = gated(**inputs, gates=ranks < 2 * third).loss
        without_best = gated(**inputs, gates=ranks >= third).loss
    print(f"Loss with every head: {loss:.4f}")
    print(f"Without the {third} least important: {without_worst:.4f}")
    print(f"Without the {third} most important: {without_best:.4f}")
    assert without_worst < without_best


if __name__ == "__main__":
    main()
