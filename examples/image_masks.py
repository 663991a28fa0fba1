"""Finds the heads that a vision transformer needs for one photograph. Needs Pillow."""

import torch
from sklearn.datasets import load_sample_image
from transformers import AutoModelForImageClassification

import advmask


def main() -> None:
    model = AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    photo = torch.tensor(load_sample_image("china.jpg")).permute(2, 0, 1)[None] / 127.5 - 1
    # Scaled and resized by hand, since the model's image processor may want torchvision.
    pixels = torch.nn.functional.interpolate(photo, 224, mode="bilinear", antialias=True)

    with advmask.GatedModel(model.requires_grad_(False)) as gated:
        masks = advmask.optimize_masks(gated, {"pixel_values": pixels}, progress=True)
        kept = gated(pixel_values=pixels, gates=masks.active).logits.argmax(1)
    label = model.config.id2label[int(masks.target)]
    print(f"{masks.active.sum()} of {masks.active.numel()} heads still see {label!r}:")
    for layer, heads in enumerate(masks.active[0]):
        print(f"layer {layer:2}", *("#" if is_open else "." for is_open in heads))
    assert torch.equal(kept, masks.target) and not masks.active.all()


if __name__ == "__main__":
    main()
