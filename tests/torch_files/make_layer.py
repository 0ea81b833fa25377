"""Record a plain torch attention layer for test_span_attention.py. Run it with torch installed."""

from pathlib import Path

import torch
from torch import nn

FEATURES, HEADS, DIM, ROWS = 24, 3, 16, 29
FREQUENCIES = torch.tensor([0.9, 0.07])


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv_proj = nn.Linear(FEATURES, 3 * HEADS * DIM, bias=False)
        self.q_norm, self.k_norm = nn.RMSNorm(DIM, eps=1e-5), nn.RMSNorm(DIM, eps=1e-5)
        self.out_proj = nn.Linear(HEADS * DIM, FEATURES, bias=False)

    def forward(self, x, allowed, positions):
        angles = torch.cat([positions[..., axis, None] * FREQUENCIES for axis in range(3)], -1)[:, None]
        rotation, pairs = torch.polar(torch.ones_like(angles), angles), angles.shape[-1]

        def rotated(heads):
            product = torch.complex(heads[..., :pairs], heads[..., pairs : 2 * pairs]) * rotation
            return torch.cat([product.real, product.imag, heads[..., 2 * pairs :]], -1)

        q, k, v = (part.unflatten(-1, (HEADS, DIM)).transpose(1, 2) for part in self.qkv_proj(x).chunk(3, -1))
        q, k = rotated(self.q_norm(q)), rotated(self.k_norm(k))
        out = nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=allowed)
        return self.out_proj(out.transpose(1, 2).flatten(2))


def main():
    torch.manual_seed(0)
    model = nn.ModuleDict({"attn": Layer(), "other": nn.Linear(1, 1)})
    layer = model["attn"]
    for norm in (layer.q_norm, layer.k_norm):
        nn.init.uniform_(norm.weight, 0.5, 1.5)
    x, dy = torch.randn(2, 2, ROWS, FEATURES)
    x[:, 0] *= 3e-3  # This is small enough for the norm's epsilon to matter.
    positions, allowed = 20 * torch.rand(2, ROWS, 3), torch.rand(2, 1, ROWS, ROWS) < 0.5
    x = x.clone().requires_grad_()
    y = layer(x, allowed, positions)
    y.backward(dy)
    record = {
        "version": 1,
        "state_dict": model.state_dict(),
        "gradients": {name: weight.grad for name, weight in layer.named_parameters()},
        "frequencies": FREQUENCIES,
        "inputs": (x.detach(), allowed, positions),
        "y": y.detach(),
        "dy": dy.clone(),
        "dx": x.grad,
    }
    torch.save(record, Path(__file__).with_name("layer.pt"))


if __name__ == "__main__":
    main()
