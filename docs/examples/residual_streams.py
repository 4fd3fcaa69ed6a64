"""Train a small model that calls the hyper-connection and attention-residual operators directly.

    python docs/examples/residual_streams.py [--steps 40] [--backend auto] [--device cpu]

Within a block, the layers read and write four residual streams. Between blocks, attention residuals choose the next
input from the results of all earlier blocks. The task is to continue a sequence that counts in steps of 1, 2 or 3.
"""

import argparse

import torch
from torch import Tensor, nn
from torch.nn import functional

import hp_ops

VOCABULARY, WIDTH, STREAMS, BLOCKS = 16, 32, 4, 2


class HyperConnected(nn.Module):
    """Wraps a layer from `[B, S, D]` to `[B, S, D]`, so that it works on streams `[B, S, n, D]`."""

    def __init__(self, layer: nn.Module, backend: str) -> None:
        super().__init__()
        self.layer, self.backend = nn.Sequential(nn.RMSNorm(WIDTH), layer), backend
        self.phi = nn.Parameter(0.02 * torch.randn(STREAMS * (STREAMS + 2), STREAMS * WIDTH))
        self.alpha = nn.Parameter(torch.ones(3))
        # The gates start half open, and each stream starts by keeping most of itself.
        self.bias = nn.Parameter(torch.cat([torch.zeros(2 * STREAMS), 3 * torch.eye(STREAMS).flatten()]))

    def forward(self, streams: Tensor) -> Tensor:
        h_in, h_post, logits = hp_ops.mhc_pre(streams, self.phi, self.alpha, self.bias, backend=self.backend)
        h_res = hp_ops.sinkhorn(logits, backend=self.backend)
        out = hp_ops.mhc_post(self.layer(h_in), streams.flatten(2), h_post, h_res, STREAMS, backend=self.backend)
        return out.view(streams.shape)


class CausalAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.inputs, self.output = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.inputs(x).chunk(3, -1)
        return self.output(functional.scaled_dot_product_attention(query, key, value, is_causal=True))


class Block(nn.Module):
    def __init__(self, backend: str) -> None:
        super().__init__()
        mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.SiLU(), nn.Linear(2 * WIDTH, WIDTH))
        self.layers = nn.Sequential(HyperConnected(CausalAttention(), backend), HyperConnected(mlp, backend))
        self.query, self.norm_weight = nn.Parameter(torch.zeros(WIDTH)), nn.Parameter(torch.ones(WIDTH))
        self.backend = backend

    def forward(self, x: Tensor, history: Tensor) -> tuple[Tensor, Tensor]:
        """x is `[B, S, D]`, and history `[B * S, N, D]`. Returns the next x, and history with this block's result."""
        result = self.layers(x[:, :, None].expand(-1, -1, STREAMS, -1)).mean(2).flatten(0, 1)
        chosen = hp_ops.block_attention_residuals(
            result, history, self.query, self.norm_weight, norm_eps=1e-6, backend=self.backend
        )
        return chosen.view(x.shape), torch.cat([history, result[:, None]], 1)


class Model(nn.Module):
    def __init__(self, backend: str) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block(backend) for _ in range(BLOCKS))
        self.head = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        history = x.view(-1, 1, WIDTH)
        for block in self.blocks:
            x, history = block(x, history)
        return self.head(x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    torch.manual_seed(0)
    model = Model(options.backend).to(options.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for step in range(1, options.steps + 1):
        starts, strides = torch.randint(VOCABULARY, (16, 1)), torch.randint(1, 4, (16, 1))
        tokens = ((starts + strides * torch.arange(9)) % VOCABULARY).to(options.device)
        loss = functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step:3}  loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
