"""Runs a small image transformer through `torch.compile`, on the GPU or else on the simulator."""

import torch
from torch import nn
from torch.nn import functional as F


class Classifier(nn.Module):
    def __init__(self, width: int = 64, heads: int = 4) -> None:
        super().__init__()
        self.heads = heads
        self.patches = nn.Conv2d(3, width, kernel_size=8, stride=8)
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.head = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 10)
        )

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x = self.patches(images).flatten(2).transpose(1, 2)
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return self.head(x.mean(1)), x[:, 1:].transpose(1, 2)


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Classifier().to(device).eval()
    images = torch.randn(2, 3, 32, 32, device=device)

    compiled = torch.compile(model, backend="stridewise")
    with torch.no_grad():
        results, references = compiled(images), model(images)

    for name, result, reference in zip(("logits", "features"), results, references):
        # On a GPU, PyTorch's own convolution rounds its operands to TF32.
        torch.testing.assert_close(result, reference, rtol=5e-3, atol=5e-3, check_stride=True)
        difference = (result - reference).abs().max()
        print(f"{name} {list(result.shape)}, strides {result.stride()}: matches eager to {difference:.1e}")


if __name__ == "__main__":
    main()
